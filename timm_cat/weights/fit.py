"""Turns a checkpoint of any known format into the exact state dict of a given model, or says why it cannot."""

import logging
import math
from typing import Any

import torch
from timm.layers import resample_patch_embed
from timm.models import adapt_input_conv

from ..layers.patches import patch_grid
from ..layers.positions import resize_grid, resize_sequence
from . import official, swin, timm_vit, vit_pytorch
from .checkpoint import Checkpoint, Tensors, blaming, listed, shape_of

_logger = logging.getLogger("timm_cat")
STEM = "patch_embed.proj.weight"
# How many values a model may have beyond its checkpoint's: a new head, a larger table, identity blocks.
MAX_GROWTH = 1 << 28


def is_foreign(tensors: Tensors) -> bool:
    return any(format.matches(tensors) for format in (official, swin, timm_vit, vit_pytorch))


def preprocessing_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What the checkpoint tells of how its images were prepared, as pretrained cfg fields."""
    if official.matches(checkpoint.tensors):
        return dict(official.PREPROCESSING)
    if swin.matches(checkpoint.tensors):
        return dict(swin.PREPROCESSING)
    args = checkpoint.train_args
    stated = {key: args[key] for key in ("input_size", "crop_pct", "mean", "std", "interpolation") if args.get(key)}
    if args.get("img_size"):
        stated.setdefault("input_size", (args.get("in_chans") or 3, args["img_size"], args["img_size"]))
    return stated


def _convert(checkpoint: Checkpoint, model: Any, target: Tensors) -> Tensors:
    tensors = checkpoint.tensors
    is_cat = any(name.startswith("stages.") for name in target)
    if is_cat and official.matches(tensors):
        return official.convert(checkpoint, model.patch_embed.grid_size)
    if is_cat and swin.matches(tensors):
        return swin.convert(tensors, target)
    if not is_cat and timm_vit.matches(tensors):
        return timm_vit.convert(tensors)
    if not is_cat and vit_pytorch.matches(tensors):
        pooling = vit_pytorch.pooling(tensors)
        if pooling and model.global_pool not in (pooling, ""):
            raise ValueError(f"it was trained with global_pool={pooling!r}, not {model.global_pool!r}")
        return vit_pytorch.convert(tensors, model.patch_embed.patch_size, model.global_pool)
    if not any("blocks." in name for name in tensors.keys() & target.keys()):
        raise ValueError(f"it holds another architecture than {type(model).__name__} (tensors: {listed(tensors)})")
    return dict(tensors)


def _resize_positions(tensors: Tensors, model: Any, target: Tensors, img_size: Any) -> None:
    if "pos_embed.table" in target and "pos_embed.table" in tensors:
        shape_of(tensors, "pos_embed.table", 4)
        tensors["pos_embed.table"] = resize_grid(tensors["pos_embed.table"], *model.patch_embed.grid_size)
    if "pos_embed" in target and "pos_embed" in tensors:
        patches = shape_of(tensors, "pos_embed", 3)[1] - ("cls_token" in tensors)
        grids = [patch_grid(img_size, tensors[STEM].shape[2:])] if img_size else []
        grids += [model.pos_grid, (math.isqrt(patches), math.isqrt(patches))]
        grid = next((grid for grid in grids if math.prod(grid) == patches), None)
        if grid is None:
            raise ValueError(f"its {patches} positions are no square grid: pass the img_size it was trained at")
        tensors["pos_embed"] = resize_sequence(tensors["pos_embed"], grid, *model.pos_grid)


def _adapt_stem(tensors: Tensors, target: Tensors) -> None:
    _, channels, *patch_size = shape_of(tensors, STEM, 4)
    _, new_channels, *new_patch_size = target[STEM].shape
    if channels != new_channels:
        if channels == 1:
            tensors[STEM] = tensors[STEM].expand(-1, new_channels, -1, -1) / new_channels
        elif channels == 3:
            tensors[STEM] = adapt_input_conv(new_channels, tensors[STEM])
    if patch_size != new_patch_size:
        tensors[STEM] = resample_patch_embed(tensors[STEM].float(), new_patch_size)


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
        faults.append("pass the file's num_classes to keep its head, or another for a new head")
    if faults:
        raise ValueError("; ".join(faults))

    for name, like in target.items():
        if like.is_floating_point() and not tensors[name].is_floating_point():
            raise ValueError(f"{name} holds {tensors[name].dtype}, not floating-point weights")
        # The extremes show any NaN or infinity, in one pass and with no mask.
        if like.is_floating_point() and not all(map(math.isfinite, tensors[name].to(like.dtype).aminmax())):
            raise ValueError(f"{name} holds weights that are not finite in {like.dtype}")


def fit(checkpoint: Checkpoint, model: Any, head: str = "keep", adapt: bool = True) -> Tensors:
    """The model's whole state dict, short of the head where that is to be new.

    `head` is "keep", "new", or "if_fits". `adapt` allows another input size, patch size or channel count.
    """
    target = model.state_dict()
    with blaming(checkpoint.source):
        held = sum(tensor.numel() for tensor in checkpoint.tensors.values())
        claimed = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
        if claimed > held + MAX_GROWTH:
            raise ValueError(f"it holds {held:,} values, far fewer than the {claimed:,} of the model asked for")
        tensors = _convert(checkpoint, model, target)
        if adapt:
            _resize_positions(tensors, model, target, checkpoint.img_size)
            _adapt_stem(tensors, target)
            _start_stage_norms(tensors, target)
        heads = [
            {name: t.shape for name, t in state.items() if name.startswith("head.")} for state in (tensors, target)
        ]
        if head == "new" or (head == "if_fits" and heads[0] != heads[1]):
            _logger.info("Loading no classifier from %s", checkpoint.source)
            tensors = {name: tensor for name, tensor in tensors.items() if name not in heads[0]}
            target = {name: tensor for name, tensor in target.items() if name not in heads[1]}
        _check(tensors, target)
    return tensors
