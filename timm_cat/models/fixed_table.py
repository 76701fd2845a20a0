"""A ViT's sin-cos table, as a plain tensor attribute.

A loader that builds on the meta device may fill a buffer with garbage. It leaves an attribute on that device, which
shows that the table is still to be made. It is saved only if someone has written other values into it.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..layers.positions import sincos_table
from ..weights.checkpoint import Tensors
from ..weights.description import KEY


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


@lru_cache(maxsize=4)  # An EMA asks for the state dict at every step.
def _stock_table(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return by_formula(shape, torch.empty(0, dtype=dtype, device=device))


def _is_overwritten(table: Tensor) -> bool:
    if type(table) is not Tensor or table.is_meta:
        return False
    return not torch.equal(table, _stock_table(table.shape, table.dtype, table.device))


def save(model: Any, state: Tensors, prefix: str, local_metadata: Any) -> None:
    if _is_overwritten(model.pos_embed):
        state[prefix + "pos_embed"] = model.pos_embed.detach()


def load(model: Any, state: Tensors, prefix: str, local_metadata: Any, *rest: Any) -> None:
    table, weight = model.pos_embed, model.patch_embed.proj.weight
    stem = state.get(prefix + "patch_embed.proj.weight")
    saved = state.get(prefix + "pos_embed")
    if isinstance(table, torch.nn.Parameter) or stem is None:
        return
    like = stem if weight.is_meta else weight
    if saved is None:  # Only a state dict that describes itself would have held an overwritten table.
        model.pos_embed = by_formula(table.shape, like) if KEY in local_metadata else placed(table, like)
    elif saved.shape == table.shape:  # Any other is reported as an unexpected key.
        model.pos_embed = state.pop(prefix + "pos_embed").detach().to(like, copy=True)
