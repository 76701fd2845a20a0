"""State dicts of vit-pytorch's `ViT`, in today's layout and the older ones."""

import math
import re
from typing import Any

from ..layers.options import pair
from .architecture import ask
from .checkpoint import Checkpoint, Tensors, shape_of

_LAYER_NAMES = {
    "0.norm": "norm1",
    "0.to_qkv": "attn.qkv",
    "0.to_out.0": "attn.proj",
    "1.net.0": "norm2",
    "1.net.1": "mlp.fc1",
    "1.net.4": "mlp.fc2",
    # From when a PreNorm module wrapped each branch.
    "0.fn.to_qkv": "attn.qkv",
    "0.fn.to_out.0": "attn.proj",
    "1.norm": "norm2",
    "1.fn.net.0": "mlp.fc1",
    "1.fn.net.3": "mlp.fc2",
}


def matches(tensors: Tensors) -> bool:
    return "pos_embedding" in tensors and any(name.startswith("to_patch_embedding.") for name in tensors)


def _projection(tensors: Tensors) -> str:
    return "to_patch_embedding.2" if "to_patch_embedding.2.weight" in tensors else "to_patch_embedding.1"


def _patch_values(tensors: Tensors) -> int:
    return shape_of(tensors, _projection(tensors) + ".weight", 2)[1]


def _pooling(tensors: Tensors) -> str | None:
    """Today's layout has a class token only to pool by it. The older ones have one either way, and do not tell."""
    token = tensors.get("cls_token")
    if token is None or not token.numel():
        return "avg"
    return "token" if token.dim() == 2 else None


def stated_args(checkpoint: Checkpoint) -> dict[str, Any]:
    pooling = _pooling(checkpoint.tensors)
    return {"global_pool": pooling} if pooling else {}


def convert(checkpoint: Checkpoint, args: dict[str, Any]) -> Tensors:
    tensors = checkpoint.tensors
    known = ask(tensors, args, "num_heads", "patch_size", "global_pool")
    patch_size, global_pool = pair("patch_size", known["patch_size"]), known["global_pool"]
    if (pooling := _pooling(tensors)) and global_pool not in (pooling, ""):
        raise ValueError(f"it was trained with global_pool={pooling!r}, not {global_pool!r}")
    names = {
        "to_patch_embedding.1": "patch_embed.pixel_norm",
        "to_patch_embedding.3": "patch_embed.norm",
        _projection(tensors): "patch_embed.proj",
        "transformer.norm": "norm",
        "mlp_head": "head",
        # A norm in the head comes after pooling, which makes a difference only to a mean.
        "mlp_head.0": "fc_norm" if global_pool == "avg" else "norm",
        "mlp_head.1": "head",
    }
    converted = {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        layer = re.fullmatch(r"transformer\.layers\.(\d+)\.(.+)", module)
        if layer and layer[2] in _LAYER_NAMES:
            name = f"blocks.{layer[1]}.{_LAYER_NAMES[layer[2]]}.{kind}"
        elif module in names:
            name = f"{names[module]}.{kind}"
        if name in converted:
            raise ValueError(f"surplus tensors: it mixes layouts, and holds {name} twice")
        converted[name] = tensor

    for old, new in (("pos_embedding", "pos_embed"), ("cls_token", "cls_token")):
        table = converted.pop(old, None)
        if table is not None and table.numel():
            converted[new] = table.unsqueeze(0) if table.dim() == 2 else table
    if _patch_values(tensors) % math.prod(patch_size):
        raise ValueError(f"its patches of {_patch_values(tensors)} values do not fit patch_size={patch_size}")
    projection = converted["patch_embed.proj.weight"].unflatten(1, (*patch_size, -1))
    converted["patch_embed.proj.weight"] = projection.permute(0, 3, 1, 2)
    return converted
