"""Weight selection (Xu et al., arXiv 2311.18823): a narrower Swin from evenly spaced channels and heads of a wider."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from . import swin
from .checkpoint import STEM, Checkpoint, Tensors, shape_of
from .placement import HEAD_DIM

TAG = "swin_init"


def _evenly_spaced(tensor: Tensor, dim: int, width: int, source_width: int, groups: int = 1, unit: int = 1) -> Tensor:
    """Keeps `width / source_width` of the axis: runs of `unit` entries, the same ones in each of its `groups`."""
    units = tensor.unflatten(dim, (groups, -1, unit))
    count = units.shape[dim + 1]
    kept = torch.linspace(0, count - 1, count * width // source_width, device=tensor.device).round().long()
    return units.index_select(dim + 1, kept).flatten(dim, dim + 2)


def _narrowed_axes(name: str, rank: int) -> dict[int, dict[str, int]]:
    if name == STEM:
        return {0: {}}
    if name.endswith("bias_table"):
        return {1: {}}
    axes: dict[int, dict[str, int]] = {dim: {} for dim in range(rank)}
    if ".qkv." in name:
        axes[0] = {"groups": 3, "unit": HEAD_DIM}
    elif name.endswith("attn.proj.weight"):
        axes[1] = {"unit": HEAD_DIM}
    elif ".downsample." in name:
        axes[rank - 1] = {"groups": 4}  # One for each of the merged tokens.
    return axes


def convert(checkpoint: Checkpoint, args: dict[str, Any]) -> Tensors:
    """Leaves the classifier out: the narrower features would not suit it."""
    tensors, width = checkpoint.tensors, args["embed_dim"]
    source_width = shape_of(tensors, STEM, 4)[0]
    if width not in range(HEAD_DIM, source_width + 1, HEAD_DIM):
        raise ValueError(f"{TAG} keeps whole heads: embed_dim must be a multiple of {HEAD_DIM}, up to {source_width}")
    selected = {}
    for name, tensor in tensors.items():
        if not name.startswith("head."):
            for dim, layout in _narrowed_axes(name, tensor.dim()).items():
                tensor = _evenly_spaced(tensor, dim, width, source_width, **layout)
            selected[name] = tensor
    return swin.convert(replace(checkpoint, tensors=selected), args)
