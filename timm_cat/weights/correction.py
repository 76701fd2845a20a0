"""The stored difference between a Swin's weights, once placed, and a distilled CAT's.

A weight is `placed * gain + whole + upᵀ @ down`, of which any part may be missing. A part's key is `weight/part`. One
that is rounded to integers has `weight/part/steps` too, with each row's unit. A narrowed model's plan is under `plan/`.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from .checkpoint import Tensors
from .placement import place


def _values(parts: Tensors, name: str) -> Tensor:
    stored = parts[name]
    if stored.is_floating_point():
        return stored.float()
    if stored.dtype == torch.uint8:  # Two 4-bit values, for a column in each half of the matrix.
        stored = torch.cat([stored >> 4, stored & 15], dim=1) - 7.5
    return stored * parts[f"{name}/steps"][:, None]


def corrected(swin: Tensors, depths: Sequence[int], correction: Tensors) -> Tensors:
    grouped: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in correction.items():
        name, _, part = key.partition("/")
        grouped[name][part] = tensor
    weights = place(swin, depths, grouped.pop("plan", {}))
    for name, parts in grouped.items():
        change = _values(parts, "whole") if "whole" in parts else _values(parts, "up").T @ _values(parts, "down")
        if name in weights:
            change = change + (weights[name] * parts["gain"] if "gain" in parts else weights[name])
        weights[name] = change
    return weights
