"""Reads a model's constructor arguments from the shapes in its state dict."""

import math
from typing import Any

from ..layers.options import MAX_DEPTH, integer, pair
from ..layers.patches import patch_grid
from . import official, vit_pytorch
from .checkpoint import Checkpoint, Tensors, count_indices, listed, shape_of
from .fit import STEM


def _classes(tensors: Tensors, head: str) -> int:
    return shape_of(tensors, head, 2)[0] if head in tensors else 0


def _cat_args(tensors: Tensors) -> dict[str, Any]:
    width, channels, patch, _ = shape_of(tensors, STEM, 4)
    stages = [f"stages.{i}." for i in range(integer("The number of stages", count_indices(tensors, "stages."), most=8))]

    def shapes(name: str) -> list[tuple[int, ...]]:
        return [shape_of(tensors, f"{stage}blocks.0.{name}", 2) for stage in stages]

    args: dict[str, Any] = {
        "patch_size": patch,
        "in_chans": channels,
        "num_classes": _classes(tensors, "head.fc.weight"),
        "embed_dim": width,
        "depths": [count_indices(tensors, stage + "blocks.") for stage in stages],
        "num_heads": [heads for _, heads in shapes("ipsa1.attn.rel_pos.relative_position_bias_table")],
        "window_size": [math.isqrt(area) for area, _ in shapes("cpsa.attn.proj.weight")],
        "mlp_ratio": [hidden / dim for hidden, dim in shapes("ipsa1.mlp.fc1.weight")],
        "qkv_bias": any(name.endswith("qkv.bias") for name in tensors),
        "patch_norm": "patch_embed.norm.weight" in tensors,
        "pos_embed": "learn" if "pos_embed.table" in tensors else "none",
    }
    if any(norms := [stage + "out_norm.weight" in tensors for stage in stages]):
        args["stage_norms"] = [*norms[:-1], True]
    if "pos_embed.table" in tensors:
        args["img_size"] = [patch * side for side in shape_of(tensors, "pos_embed.table", 4)[1:3]]
    if args["num_classes"] and tensors["head.fc.weight"].shape[1] == width * 2 ** len(stages):
        args["global_pool"] = "catavgmax"
    return args


def _vit_args(tensors: Tensors, given: dict[str, Any]) -> dict[str, Any]:
    width, channels, *patch = shape_of(tensors, STEM, 4)
    inner, left_over = divmod(shape_of(tensors, "blocks.0.attn.qkv.weight", 2)[0], 3 * given["num_heads"])
    if left_over:
        raise ValueError(f"its attention does not split into num_heads={given['num_heads']}")
    if "pos_embed" in tensors:
        patches = shape_of(tensors, "pos_embed", 3)[1] - ("cls_token" in tensors)
        if patches != math.prod(patch_grid(given["img_size"], patch)):
            raise ValueError(f"it has positions for {patches} patches, which does not fit img_size={given['img_size']}")
    return {
        "img_size": given["img_size"],
        "global_pool": given["global_pool"],
        "num_heads": given["num_heads"],
        "patch_size": patch,
        "in_chans": channels,
        "num_classes": _classes(tensors, "head.weight"),
        "embed_dim": width,
        "depth": integer("The number of blocks", count_indices(tensors, "blocks."), most=MAX_DEPTH),
        "dim_head": inner,
        "mlp_dim": shape_of(tensors, "blocks.0.mlp.fc1.weight", 2)[0],
        "pos_embed": "learn" if "pos_embed" in tensors else "sincos",
        "patch_norm": "patch_embed.norm.weight" in tensors,
        "class_token": "cls_token" in tensors,
        "fc_norm": "fc_norm.weight" in tensors,
    }


def _ask(tensors: Tensors, given: dict[str, Any], **told: Any) -> dict[str, Any]:
    """`told` holds what the file tells of each argument, None for nothing."""
    if not any(".to_out." in name or ".attn.proj." in name for name in tensors):
        told["num_heads"] = 1  # Only the single-head case has no output projection.
    known = {name: given.get(name) if value is None else value for name, value in told.items()}
    if unknown := [name for name, value in known.items() if value is None]:
        raise ValueError(
            f"a ViT's weights do not tell its {', '.join(unknown)}. Pass {'them' if unknown[1:] else 'it'} by name, "
            f"as in load_model(path, {unknown[0]}=...) or --model-kwargs {unknown[0]}=..., or name a registered model"
        )
    integer("num_heads", known["num_heads"])
    return known


def read_architecture(checkpoint: Checkpoint, given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The family, "cat" or "vit", and its arguments. `given` supplies what the shapes cannot tell."""
    tensors = checkpoint.tensors
    if official.matches(tensors):
        grid = patch_grid(given["img_size"], given.get("patch_size", 4)) if given.get("img_size") else None
        return "cat", _cat_args(official.convert(checkpoint, grid)) | official.stated_args(checkpoint)
    if any(".cpsa.attn." in name for name in tensors):
        return "cat", _cat_args(tensors)
    if vit_pytorch.matches(tensors):
        pooling = vit_pytorch.pooling(tensors)
        known = _ask(tensors, given, num_heads=None, patch_size=None, img_size=None, global_pool=pooling)
        converted = vit_pytorch.convert(tensors, pair("patch_size", known["patch_size"]), known["global_pool"])
        return "vit", _vit_args(converted, known)
    if "blocks.0.attn.qkv.weight" in tensors and not any(name.endswith("qkv.bias") for name in tensors):
        return "vit", _vit_args(tensors, _ask(tensors, given, num_heads=None, img_size=None, global_pool=None))
    raise ValueError(f"it holds another architecture than CAT or the classic ViT (tensors: {listed(tensors)})")


def read_input_and_classes(checkpoint: Checkpoint) -> dict[str, Any]:
    """The arguments that vary within one named architecture."""
    tensors = checkpoint.tensors
    if official.matches(tensors):
        tensors = official.convert(checkpoint)
    head = next((name for name in ("head.fc", "head", "mlp_head", "mlp_head.1") if name + ".weight" in tensors), "head")
    args: dict[str, Any] = {"num_classes": _classes(tensors, head + ".weight")}
    if STEM in tensors:
        args["in_chans"] = shape_of(tensors, STEM, 4)[1]
    if "pos_embed.table" in tensors:
        args["img_size"] = _cat_args(tensors)["img_size"]
    return args
