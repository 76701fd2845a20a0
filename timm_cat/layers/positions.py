"""Absolute position tables, and how they follow the input's size."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import register_notrace_function, trunc_normal_
from torch import Tensor, nn

from .shapes import surely


def sincos_table(positions: int, dim: int) -> Tensor:
    """The fixed 1-D table, (positions, dim) in float64: sines in the even columns and cosines in the odd ones."""
    columns = torch.arange(dim, dtype=torch.float64, device="cpu")
    angles = torch.arange(positions, dtype=torch.float64, device="cpu")[:, None] / 10000 ** (2 * (columns // 2) / dim)
    return torch.where(columns % 2 == 0, angles.sin(), angles.cos())


def _antialiased_weights(old: int, new: int, like: Tensor) -> Tensor:
    """One axis of `F.interpolate(mode="bicubic", antialias=True)` as a matrix, which ONNX can express at any size."""
    step = like.new_ones(1) * old / new
    sources = torch.arange(old, device=like.device).to(like.dtype) + 0.5
    centres = (torch.arange(new, device=like.device).to(like.dtype) + 0.5) * step
    d = ((sources - centres[:, None]) / step.clamp(min=1.0)).abs().clamp(max=2.0)
    weights = torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)
    return weights / weights.sum(dim=1, keepdim=True)


@register_notrace_function
def resize_grid(table: Tensor, height: int, width: int, antialias: bool = False) -> Tensor:
    """Resizes a (1, height, width, dim) table bicubically. CAT's authors do not antialias; timm's ViTs do."""
    if surely(table.shape[1] == height) and surely(table.shape[2] == width):
        return table
    exact = table if table.dtype == torch.float64 else table.float()
    if antialias:
        exact = _antialiased_weights(table.shape[2], width, exact).to(exact.dtype) @ exact
        exact = (_antialiased_weights(table.shape[1], height, exact) @ exact.transpose(1, 2)).transpose(1, 2)
    else:
        exact = F.interpolate(exact.permute(0, 3, 1, 2), size=[height, width], mode="bicubic").permute(0, 2, 3, 1)
    return exact.to(table.dtype)


@register_notrace_function
def resize_sequence(table: Tensor, old: tuple[int, int], height: int, width: int) -> Tensor:
    """Resizes a ViT's (1, tokens, dim) table as a grid. Rows before the grid, the class token's, stay as they are."""
    if surely(old[0] == height) and surely(old[1] == width):
        return table
    prefix = table.shape[1] - old[0] * old[1]
    grid = resize_grid(table[:, prefix:].reshape(1, old[0], old[1], -1), height, width, antialias=True)
    return torch.cat([table[:, :prefix], grid.flatten(1, 2)], dim=1)


class PositionGrid(nn.Module):
    """Adds a learned table to NHWC tokens."""

    def __init__(self, grid: tuple[int, int], dim: int, **dd: Any) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(1, *grid, dim, **dd))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        trunc_normal_(self.table, std=0.02)

    def set_grid(self, grid: tuple[int, int]) -> None:
        if grid != self.table.shape[1:3]:
            self.table = nn.Parameter(resize_grid(self.table.detach(), *grid).contiguous(), self.table.requires_grad)

    def forward(self, x: Tensor) -> Tensor:
        return x + resize_grid(self.table, x.shape[1], x.shape[2])
