"""Turns converted tensors into the exact state dict of a given model, or says why it cannot."""

import math
from collections.abc import Collection
from typing import Any

import torch
from timm.layers import resample_patch_embed
from timm.models import adapt_input_conv

from ..layers import CPSA, IPSA
from ..layers.patches import patch_grid
from ..layers.positions import resize_grid, resize_sequence
from ..layers.windows import resize_bias_table, resize_cpsa
from .architecture import read_windows
from .checkpoint import STEM, Tensors, listed, shape_of
from .formats import Format

# How many values a model may have beyond its checkpoint's: a new head, a larger table, identity blocks.
MAX_GROWTH = 1 << 28


def _resize_positions(tensors: Tensors, model: Any, target: Tensors, trained_size: Any) -> None:
    if "pos_embed.table" in target and "pos_embed.table" in tensors:
        tensors["pos_embed.table"] = resize_grid(tensors["pos_embed.table"], *model.patch_embed.grid_size)
    if "pos_embed" in target and "pos_embed" in tensors and tensors["pos_embed"].dim() == 3:
        if isinstance(model.pos_embed, torch.nn.Parameter):  # A fixed table keeps its grid.
            grid = patch_grid(trained_size, tensors[STEM].shape[2:])
            if tensors["pos_embed"].shape[1] - ("cls_token" in tensors) != math.prod(grid):
                raise ValueError(f"its position table does not fit the img_size={trained_size} that it states")
            tensors["pos_embed"] = resize_sequence(tensors["pos_embed"], grid, *model.pos_grid)


def _adapt_channels(tensors: Tensors, target: Tensors) -> None:
    channels, new_channels = shape_of(tensors, STEM, 4)[1], target[STEM].shape[1]
    if channels == 1 != new_channels:
        tensors[STEM] = tensors[STEM].expand(-1, new_channels, -1, -1) / new_channels
    elif channels == 3 != new_channels:
        tensors[STEM] = adapt_input_conv(new_channels, tensors[STEM])


def _resize_windows(tensors: Tensors, model: Any) -> None:
    for index, (stage, side) in enumerate(zip(model.stages, read_windows(tensors), strict=False)):
        for path, layer in stage.named_modules(prefix=f"stages.{index}"):
            if isinstance(layer, IPSA | CPSA) and layer.window_size != (side, side):
                old = {name: tensors[f"{path}.{name}"] for name in layer.state_dict()}
                if isinstance(layer, CPSA):
                    new = resize_cpsa(old, (side, side), layer.window_size)
                else:
                    table = "rel_pos.relative_position_bias_table"
                    new = {table: resize_bias_table(old[table], (side, side), layer.window_size)}
                tensors.update({f"{path}.{name}": tensor for name, tensor in new.items()})


def _start_stage_norms(tensors: Tensors, target: Tensors) -> None:
    """A classifier has none, and the authors' detectors start theirs afresh too."""
    if not any(".out_norm." in name for name in tensors):
        for name, like in target.items():
            if ".out_norm." in name:
                tensors[name] = torch.full(like.shape, float(name.endswith("weight")), device="cpu")


def _check(tensors: Tensors, target: Tensors) -> None:
    faults = []
    if missing := [name for name in target if name not in tensors]:
        faults.append(f"missing tensors: {listed(missing)}")
    if surplus := [name for name in tensors if name not in target]:
        faults.append(f"surplus tensors: {listed(surplus)}")
    if wrong := [name for name in target if name in tensors and tensors[name].shape != target[name].shape]:
        shapes = (f"{name} is {tuple(tensors[name].shape)}, not {tuple(target[name].shape)}" for name in wrong)
        faults.append(f"wrong shapes: {listed(shapes, 2)}")
    if any(".out_norm." in name for name in surplus):
        faults.append("pass stage_norms=True to keep a dense backbone's output norms")
    if any(name.startswith("head.") for name in missing + wrong):
        faults.append("pass another num_classes for a new head")
    if faults:
        raise ValueError("; ".join(faults))

    for name, like in target.items():
        if like.is_floating_point() and not tensors[name].is_floating_point():
            raise ValueError(f"{name} holds {tensors[name].dtype}, not floating-point weights")
        # The extremes show any NaN or infinity, in one pass and with no mask.
        if like.is_floating_point() and not all(map(math.isfinite, tensors[name].to(like.dtype).aminmax())):
            raise ValueError(f"{name} holds weights that are not finite in {like.dtype}")


def _head_shapes(state: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in state.items() if name.startswith("head.")}


def fit(
    tensors: Tensors, format: Format, model: Any, changed: Collection[str], trained_size: Any, keep_head: bool
) -> Tensors:
    """The model's whole state dict, short of the head where that is to be new.

    The tensors are adapted to the model arguments named in `changed`. Any other difference is an error.
    """
    tensors, target = dict(tensors), model.state_dict()
    held = sum(tensor.numel() for tensor in tensors.values())
    claimed = sum(tensor.numel() for tensor in model.parameters())
    if claimed > held + MAX_GROWTH:
        raise ValueError(f"it holds {held:,} values, far fewer than the {claimed:,} of the model asked for")
    if format.complete:
        format.complete(tensors, target)
    if "pos_embed" in tensors and format.family == "vit":
        target.setdefault("pos_embed", model.pos_embed)  # A sin-cos table is saved only once it is overwritten.
    if "img_size" in changed or "patch_size" in changed:
        _resize_positions(tensors, model, target, trained_size)
    if "patch_size" in changed and tensors[STEM].shape[2:] != target[STEM].shape[2:]:
        tensors[STEM] = resample_patch_embed(tensors[STEM].float(), list(target[STEM].shape[2:]))
    if "in_chans" in changed:
        _adapt_channels(tensors, target)
    if "window_size" in changed:
        _resize_windows(tensors, model)
    if "stage_norms" in changed:
        _start_stage_norms(tensors, target)
    if not keep_head or ("num_classes" in changed and _head_shapes(tensors) != _head_shapes(target)):
        tensors, target = ({k: t for k, t in state.items() if not k.startswith("head.")} for state in (tensors, target))
    _check(tensors, target)
    return tensors
