"""A ViT's sin-cos table, as a plain tensor attribute.

A loader that builds on the meta device may fill a buffer with garbage. It leaves an attribute on that device, which
shows that the table is still to be made. It is saved only if someone has written other values into it.
"""

from typing import Any

import torch
from torch import Tensor

from ..layers.positions import sincos_table
from ..weights.checkpoint import Tensors


def by_formula(shape: Any, like: Tensor) -> Tensor:
    if like.is_meta:
        return like.new_empty(shape)
    with torch.inference_mode(False):
        return sincos_table(*shape[1:]).float().to(like.dtype).to(like.device)[None]


def placed(table: Tensor, like: Tensor) -> Tensor:
    """The table with the weights' device and dtype."""
    if table.is_meta or (table.dtype != like.dtype and not _is_overwritten(table)):
        return by_formula(table.shape, like)
    return table.to(like)


def current(model: Any, tokens: Tensor) -> Tensor:
    """The model's table of either kind, brought along if a loader has set the weights without moving the module."""
    table = model.pos_embed
    if isinstance(tokens, Tensor) and table.device != tokens.device and not isinstance(table, torch.nn.Parameter):
        table = placed(table, model.patch_embed.proj.weight)
        if not torch.compiler.is_compiling():
            model.pos_embed = table
    return table


def _is_overwritten(table: Tensor) -> bool:
    return type(table) is Tensor and not table.is_meta and not torch.equal(table, by_formula(table.shape, table))


def save(model: Any, state: Tensors, prefix: str, local_metadata: Any) -> None:
    if _is_overwritten(model.pos_embed):
        state[prefix + "pos_embed"] = model.pos_embed.detach()


def load(model: Any, state: Tensors, prefix: str, *rest: Any) -> None:
    table, weight = model.pos_embed, model.patch_embed.proj.weight
    stem = state.get(prefix + "patch_embed.proj.weight")
    saved = state.get(prefix + "pos_embed")
    if isinstance(table, torch.nn.Parameter) or stem is None:
        return
    like = stem if weight.is_meta else weight
    if saved is None:
        model.pos_embed = by_formula(table.shape, like)
    elif saved.shape == table.shape:  # Any other is reported as an unexpected key.
        model.pos_embed = state.pop(prefix + "pos_embed").detach().to(like, copy=True)
