"""The algebra in cache-sized tiles, on no sample that drop path discards, keeping little for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from torch import Tensor, nn

from ...layers import IPSA
from ...layers.shapes import ceil_div
from ..algebra import Algebra, Branch, Normalise, Weights
from .matmul import linear
from .projection import Project

# Values in a tile of the residual stream. Its temporaries, up to four times as large, stay in the cache and below
# the size at which the allocator maps fresh pages.
TILE_VALUES = 5 << 17
# Every tile reads all the weights, and in training writes their gradients, so wide layers take more than that.
MIN_TILE_TOKENS = 1600


def _in_tiles(function: Branch, x: Tensor, steps: dict[int, int]) -> Tensor:
    """Applies a function that keeps shape and dtype to tiles of at most `steps[dim]` along each dim."""
    for dim, step in steps.items():
        if x.shape[dim] <= step:
            continue
        results = (_in_tiles(function, tile, steps) for tile in x.split(step, dim))
        if torch.is_grad_enabled():
            return torch.cat(list(results), dim)
        # One live tile at a time lets the allocator hand out the same warm memory again.
        out = x.new_empty(x.shape)
        for place, result in zip(out.split(step, dim), results, strict=True):
            place.copy_(result)
        return out
    return function(x)


def _even_step(length: int, most: int) -> int:
    return ceil_div(length, ceil_div(length, max(most, 1)))


class Cpu(Algebra):
    def weights(self, layer: Any) -> Weights:
        # `Project` casts as it goes, so no 16-bit copy is kept, and the tiles' gradients add up in float32.
        return Weights(layer.weight, self.cast(layer.bias)) if torch.is_grad_enabled() else super().weights(layer)

    def project(self, layer: Weights, prepare: Callable[..., Tensor], *inputs: Any) -> Tensor:
        if torch.is_grad_enabled():
            return Project.apply(prepare, *layer, *inputs)
        return linear(prepare(*inputs), *layer)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
        # The fused kernel has no gradient for a bias, and in 16 bits its small products bypass oneDNN.
        if bias is not None and not torch.is_grad_enabled() and q.dtype == torch.float32:
            return F.scaled_dot_product_attention(q, k, v, bias.detach(), scale=scale)
        return super().attend(q, k, v, bias, scale)

    def mlp(self, mlp: Any, norm: Normalise) -> Branch:
        if torch.is_grad_enabled():
            return super().mlp(mlp, norm)
        fc1, fc2 = self.weights(mlp.fc1), self.weights(mlp.fc2)
        return lambda x: linear(linear(norm(x), *fc1, gelu=True), *fc2)

    def across_windows(self, attn: Any) -> Branch:
        run = super().across_windows(attn)
        # Sixteen channels fill a cache line.
        return lambda x: _in_tiles(run, x, {3: 16 * ceil_div(TILE_VALUES, 16 * x.shape[:3].numel())})

    def _add_tiled(self, x: Tensor, norm: nn.Module, module: nn.Module, scale: float) -> Tensor:
        branch = self.branch(module, norm, x)

        def add(tile: Tensor) -> Tensor:
            update = branch(tile)
            if torch.is_grad_enabled() or scale != 1 or update.dtype != tile.dtype or not update.is_contiguous():
                return torch.add(tile, update, alpha=scale)
            return update.add_(tile)

        tokens = max(TILE_VALUES // x.shape[-1], MIN_TILE_TOKENS)
        if x.shape[:-1].numel() <= tokens:
            return add(x)
        if type(module) is Mlp:
            rows = x.flatten(0, -2)
            return _in_tiles(add, rows, {0: _even_step(len(rows), tokens)}).view_as(x)
        steps = {0: _even_step(len(x), tokens // x.shape[1:-1].numel())}
        if type(module) is IPSA and x.shape[1] * x.shape[2] > tokens:
            window = module.window_size[0]
            steps[1] = window * _even_step(ceil_div(x.shape[1], window), tokens // (window * x.shape[2]))
        return _in_tiles(add, x, steps)

    def add_branch(self, x: Tensor, norm: nn.Module, module: nn.Module, drop_path: nn.Module) -> Tensor:
        drawn = self.draw_scales(drop_path, x)
        scales = [1.0] * len(x) if drawn is None else drawn.flatten().tolist()
        kept = [index for index, scale in enumerate(scales) if scale]
        if len(kept) == len(x):
            return self._add_tiled(x, norm, module, scales[0])
        if not kept:  # Adds zero, and gives DDP a gradient for every weight.
            return x + sum(weight.narrow(0, 0, 0).sum() for part in (norm, module) for weight in part.parameters())
        samples = list(x.unbind())
        updated = self._add_tiled(torch.stack([samples[index] for index in kept]), norm, module, scales[kept[0]])
        for index, sample in zip(kept, updated.unbind(), strict=True):
            samples[index] = sample
        return torch.stack(samples)
