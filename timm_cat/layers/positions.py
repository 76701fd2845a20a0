"""Position tables, and how they follow the input's size."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import trunc_normal_
from torch import Tensor, nn

from .shapes import surely
from .tracing import fx_leaf
from .windows import resize_bias_table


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


@fx_leaf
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


@fx_leaf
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


class RelativeBias(nn.Module):
    """A learned bias for each head and each offset between two tokens of a window, in Swin's order.

    Unlike timm's, it has no index buffer, which loaders that build on the meta device leave unfilled.
    """

    def __init__(self, window_size: tuple[int, int], num_heads: int, **dd: Any) -> None:
        super().__init__()
        self.window_size = p, q = window_size
        self.relative_position_bias_table = nn.Parameter(torch.empty((2 * p - 1) * (2 * q - 1), num_heads, **dd))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        trunc_normal_(self.relative_position_bias_table, std=0.02)

    def set_window_size(self, window_size: tuple[int, int]) -> None:
        if window_size != self.window_size:
            table = self.relative_position_bias_table
            resized = resize_bias_table(table, self.window_size, window_size)
            self.relative_position_bias_table = nn.Parameter(resized, table.requires_grad)
            self.window_size = window_size

    def get_bias(self) -> Tensor:
        """(1, heads, queries, keys). A query's row is a window of the table, read backwards."""
        p, q = self.window_size
        offsets = self.relative_position_bias_table.t().reshape(-1, 2 * p - 1, 2 * q - 1)
        return offsets.unfold(1, p, 1).unfold(2, q, 1).flip(3, 4).reshape(1, -1, p * q, p * q).contiguous()
