"""Reads a model's constructor arguments from the shapes in its state dict."""

import math
from collections.abc import Sequence
from typing import Any

from ..layers.options import MAX_DEPTH, integer
from ..layers.patches import patch_grid
from .checkpoint import STEM, Tensors, count_indices, shape_of


def trained_size(patches: int, patch_size: Sequence[int], likely_sizes: Sequence[Any]) -> Any:
    """The image size behind a flat position table: the first likely one that fits, or else a square grid."""
    square = [math.isqrt(patches) * side for side in patch_size]
    for size in (*likely_sizes, square):
        if size and math.prod(patch_grid(size, patch_size)) == patches:
            return size
    raise ValueError(f"its {patches} positions are no square grid: pass the img_size it was trained at")


def ask(tensors: Tensors, given: dict[str, Any], *names: str) -> dict[str, Any]:
    """Those arguments of a ViT that only the caller can know."""
    known = {name: given.get(name) for name in names}
    if not any(".to_out." in name or ".attn.proj." in name for name in tensors):
        known["num_heads"] = 1  # Only the single-head case has no output projection.
    if unknown := [name for name, value in known.items() if value is None]:
        raise ValueError(
            f"a ViT's weights do not tell its {', '.join(unknown)}. Pass {'them' if unknown[1:] else 'it'} by name, "
            f"as in load_model(path, {unknown[0]}=...) or --model-kwargs {unknown[0]}=..., or name a registered model"
        )
    integer("num_heads", known["num_heads"])
    return known


def read_sizes(tensors: Tensors, likely_sizes: Sequence[Any]) -> dict[str, Any]:
    """The arguments that vary within one architecture, as far as the tensors show them."""
    _, channels, *patch_size = shape_of(tensors, STEM, 4)
    head = next((name for name in ("head.fc.weight", "head.weight") if name in tensors), None)
    args: dict[str, Any] = {"in_chans": channels, "num_classes": shape_of(tensors, head, 2)[0] if head else 0}
    if "pos_embed.table" in tensors:
        grid = shape_of(tensors, "pos_embed.table", 4)[1:3]
        fitting = (size for size in likely_sizes if size and patch_grid(size, patch_size) == grid)
        args["img_size"] = next(fitting, [side * patch for side, patch in zip(grid, patch_size, strict=True)])
    elif "pos_embed" in tensors:
        patches = shape_of(tensors, "pos_embed", 3)[1] - ("cls_token" in tensors)
        args["img_size"] = trained_size(patches, patch_size, likely_sizes)
    return args


def read_windows(tensors: Tensors) -> list[int]:
    names = (f"stages.{i}.blocks.0.cpsa.attn.proj.weight" for i in range(count_indices(tensors, "stages.")))
    return [math.isqrt(shape_of(tensors, name, 2)[0]) for name in names]


def read_cat(tensors: Tensors, given: dict[str, Any]) -> dict[str, Any]:
    width, _, patch, _ = shape_of(tensors, STEM, 4)
    stages = [f"stages.{i}." for i in range(integer("The number of stages", count_indices(tensors, "stages."), most=8))]

    def shapes(name: str) -> list[tuple[int, ...]]:
        return [shape_of(tensors, f"{stage}blocks.0.{name}", 2) for stage in stages]

    args: dict[str, Any] = {
        "patch_size": patch,
        "embed_dim": width,
        "depths": [count_indices(tensors, stage + "blocks.") for stage in stages],
        "num_heads": [heads for _, heads in shapes("ipsa1.attn.rel_pos.relative_position_bias_table")],
        "window_size": read_windows(tensors),
        "mlp_ratio": [hidden / dim for hidden, dim in shapes("ipsa1.mlp.fc1.weight")],
        "qkv_bias": any(name.endswith("qkv.bias") for name in tensors),
        "patch_norm": "patch_embed.norm.weight" in tensors,
        "pos_embed": "learn" if "pos_embed.table" in tensors else "none",
    }
    if any(norms := [stage + "out_norm.weight" in tensors for stage in stages]):
        args["stage_norms"] = [*norms[:-1], True]
    if "head.fc.weight" in tensors and shape_of(tensors, "head.fc.weight", 2)[1] == width * 2 ** len(stages):
        args["global_pool"] = "catavgmax"
    return args


def read_vit(tensors: Tensors, given: dict[str, Any]) -> dict[str, Any]:
    known = ask(tensors, given, "num_heads", "global_pool", *([] if "pos_embed" in tensors else ["img_size"]))
    width, _, *patch = shape_of(tensors, STEM, 4)
    inner, left_over = divmod(shape_of(tensors, "blocks.0.attn.qkv.weight", 2)[0], 3 * known["num_heads"])
    if left_over:
        raise ValueError(f"its attention does not split into num_heads={known['num_heads']}")
    return known | {
        "patch_size": patch,
        "embed_dim": width,
        "depth": integer("The number of blocks", count_indices(tensors, "blocks."), most=MAX_DEPTH),
        "dim_head": inner,
        "mlp_dim": shape_of(tensors, "blocks.0.mlp.fc1.weight", 2)[0],
        "pos_embed": "learn" if "pos_embed" in tensors else "sincos",
        "patch_norm": "patch_embed.norm.weight" in tensors,
        "class_token": "cls_token" in tensors,
        "fc_norm": "fc_norm.weight" in tensors,
    }
