"""The CAT authors' classification, detection and segmentation checkpoints."""

import re
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from ..layers.patches import patch_grid
from .architecture import trained_size
from .checkpoint import STEM, Checkpoint, Tensors, count_indices, shape_of

REPOSITORY = "https://github.com/linhezheng19/CAT"
RELEASES = f"{REPOSITORY}/releases"
PREPROCESSING = {
    "crop_pct": 0.875,
    "interpolation": "bicubic",
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
}
_BLOCKS = {"pre_ipsa": "ipsa1", "cpsa": "cpsa", "post_ipsa": "ipsa2"}


def matches(tensors: Tensors) -> bool:
    return any(".cpsa_blocks." in name for name in tensors)


def _rename(name: str, stages: int) -> str:
    if found := re.fullmatch(r"layers\.(\d+)\.(pre_ipsa|cpsa|post_ipsa)_blocks\.(\d+)\.(.+)", name):
        rest = found[4].replace("attn.relative", "attn.rel_pos.relative")
        return f"stages.{found[1]}.blocks.{found[3]}.{_BLOCKS[found[2]]}.{rest}"
    if found := re.fullmatch(r"layers\.(\d+)\.(downsample\..+)", name):
        return f"stages.{int(found[1]) + 1}.{found[2]}"
    if found := re.fullmatch(r"norm(\d+)\.(.+)", name):
        return f"norm.{found[2]}" if int(found[1]) == stages - 1 else f"stages.{found[1]}.out_norm.{found[2]}"
    return re.sub(r"^head\.", "head.fc.", name)


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.authors_config.get("MODEL", {}).get("CAT", {})


def stated_args(checkpoint: Checkpoint) -> dict[str, Any]:
    """What the config says of parts whose absence from the tensors would otherwise pass for a smaller model."""
    config = _config(checkpoint)
    args = {"depths": config["DEPTHS"]} if "DEPTHS" in config else {}
    return args | ({"pos_embed": "learn"} if config.get("APE") else {})


def convert(checkpoint: Checkpoint, args: dict[str, Any]) -> Tensors:
    if _config(checkpoint).get("QK_SCALE") is not None:
        raise ValueError("it was trained with a custom QK_SCALE, which is not supported")
    tensors = checkpoint.tensors
    stages = count_indices(tensors, "layers.")
    converted = {_rename(name, stages): tensor for name, tensor in tensors.items()}
    if len(converted) != len(tensors):
        raise ValueError(f"surplus tensors: it has both norm and norm{stages - 1}")

    table = converted.pop("ape", None)
    if table is not None and table.dim() == 4:
        converted["pos_embed.table"] = table.permute(0, 2, 3, 1)
    elif table is not None:
        tokens = shape_of(tensors, "ape", 3)[1]
        # Their configs can only describe square images; their class takes others.
        patch_size = shape_of(tensors, STEM, 4)[2:]
        size = trained_size(tokens, patch_size, [args.get("img_size")])
        converted["pos_embed.table"] = table.unflatten(1, patch_grid(size, patch_size))
    return converted
