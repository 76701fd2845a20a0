"""A block's residual branches in eager mode on the CPU.

The same sums as the modules' own `forward`, worked in cache-sized tiles, on no padded token that can be spared and
on no sample that drop path discards. Nothing is cached between calls, so weights may change in any way.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention, DropPath, Mlp
from torch import Tensor, nn

from .cpsa import CPSA
from .guards import is_stock
from .ipsa import IPSA
from .matmul import linear
from .projection import project, project_normalised
from .shapes import ceil_div, crop_like, pad_to_multiple

# Values in a tile of the residual stream. Its temporaries, up to four times as large, stay in the cache and below
# the size at which the allocator maps fresh pages.
_TILE_VALUES = 5 << 16
# Every tile reads all the weights, and in training writes their gradients, so wide layers take more than that.
_MIN_TILE_TOKENS = 800

Branch = Callable[[Tensor], Tensor]


def _in_tiles(function: Branch, x: Tensor, steps: dict[int, int]) -> Tensor:
    """Applies a shape-preserving function to tiles of at most `steps[dim]` along each dim."""
    for dim, step in steps.items():
        if x.shape[dim] <= step:
            continue
        results = (_in_tiles(function, tile, steps) for tile in x.split(step, dim))
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return torch.cat(list(results), dim)
        # One live tile at a time lets the allocator hand out the same warm memory again.
        out = x.new_empty(x.shape)
        for place, result in zip(out.split(step, dim), results, strict=True):
            place.copy_(result)
        return out
    return function(x)


def _even_step(length: int, most: int) -> int:
    return ceil_div(length, ceil_div(length, max(most, 1)))


def _mlp(mlp: Any, norm: nn.LayerNorm, x: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return project(mlp.fc2.weight, mlp.fc2.bias, F.gelu, project_normalised(mlp.fc1, norm, x))
    return linear(linear(norm(x), mlp.fc1.weight, mlp.fc1.bias, gelu=True), mlp.fc2.weight, mlp.fc2.bias)


def _ipsa(attn: IPSA, norm: nn.LayerNorm, x: Tensor) -> Tensor:
    def attend(qkv: Tensor, qkv_bias: Tensor | None, position_bias: Tensor) -> Tensor:
        padded = pad_to_multiple(qkv, attn.window_size)
        if padded is not qkv and qkv_bias is not None:
            # A padded token is zero, so its query, key and value are the layer's bias.
            padded[:, qkv.shape[1] :] = qkv_bias
            padded[:, :, qkv.shape[2] :] = qkv_bias
        if not torch.is_grad_enabled():
            position_bias = position_bias.detach()  # A bias that requires grad rules out the flash kernel.
        return crop_like(attn.attend_in_windows(padded, position_bias), qkv)

    qkv = project_normalised(attn.qkv, norm, x)
    return project(attn.proj.weight, attn.proj.bias, attend, qkv, attn.qkv.bias, attn.rel_pos.get_bias())


def _cpsa(attn: CPSA, norm: nn.LayerNorm, x: Tensor) -> Tensor:
    folded = attn.fold()

    def mix(channels: Tensor) -> Tensor:
        windows = attn.group(pad_to_multiple(channels, attn.window_size)).contiguous()
        mixed = project(
            folded.out_weight, folded.out_bias, attn.mix_folded, windows, folded.query_weight, folded.query_bias
        )
        return crop_like(attn.ungroup(mixed), channels)

    # Sixteen channels fill a cache line.
    step = 16 * ceil_div(2 * _TILE_VALUES, 16 * x[..., 0].numel())
    return _in_tiles(mix, norm(x), {3: step})


def _self_attention(attn: Any, norm: nn.LayerNorm, x: Tensor) -> Tensor:
    qkv = project_normalised(attn.qkv, norm, x).unflatten(-1, (3, attn.num_heads, attn.head_dim))
    mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
    return project(attn.proj.weight, attn.proj.bias, Tensor.contiguous, mixed)


_BRANCHES: dict[type, Callable[[Any, Any, Tensor], Tensor]] = {
    Mlp: _mlp,
    IPSA: _ipsa,
    CPSA: _cpsa,
    Attention: _self_attention,
}


def _has_shortcut(norm: nn.Module, branch: Any, drop_path: nn.Module) -> bool:
    if type(branch) not in _BRANCHES or type(norm) is not nn.LayerNorm or not is_stock(norm, branch, drop_path):
        return False
    if type(branch) is Mlp:
        layers, absent = (branch.fc1, branch.fc2), [branch.norm]
        usual = type(branch.act) is nn.GELU and branch.act.approximate == "none"
    else:
        layers = branch.qkv, branch.proj
        absent = [branch.q_norm, branch.k_norm, branch.norm] if type(branch) is Attention else []
        usual = branch.fused_attn and not getattr(branch, "use_kernels", False)
    return (
        usual
        and all(type(layer) is nn.Linear for layer in layers)
        and all(type(layer) is nn.Identity for layer in absent)
        and type(drop_path) in (DropPath, nn.Identity)
    )


def _add_tiled(x: Tensor, norm: nn.Module, branch: nn.Module, scale: float) -> Tensor:
    run = partial(_BRANCHES[type(branch)], branch, norm)

    def add(tile: Tensor) -> Tensor:
        return torch.add(tile, run(tile), alpha=scale)

    # Without autograd a tile costs less to start, and smaller ones keep the allocator from trimming its heap.
    values = _TILE_VALUES if torch.is_grad_enabled() else _TILE_VALUES // 4
    tokens = max(values // x.shape[-1], _MIN_TILE_TOKENS)
    if type(branch) is Mlp:
        rows = x.flatten(0, -2)
        return _in_tiles(add, rows, {0: _even_step(len(rows), tokens)}).view_as(x)
    steps = {0: _even_step(len(x), tokens // x.shape[1:-1].numel())}
    if type(branch) is IPSA and x.shape[1] * x.shape[2] > tokens:
        window = branch.window_size[0]
        steps[1] = window * _even_step(ceil_div(x.shape[1], window), tokens // (window * x.shape[2]))
    return _in_tiles(add, x, steps)


def add_branch(x: Tensor, norm: nn.Module, branch: nn.Module, drop_path: nn.Module) -> Tensor:
    """`x + drop_path(branch(norm(x)))`."""
    if not len(x) or not _has_shortcut(norm, branch, drop_path):
        return x + drop_path(branch(norm(x)))
    if not (isinstance(drop_path, DropPath) and drop_path.training and drop_path.drop_prob):
        return _add_tiled(x, norm, branch, 1.0)

    # The module draws the mask, so a seed gives the same run on every path.
    scales = drop_path(x.new_ones(len(x), 1)).flatten().tolist()
    kept = [index for index, scale in enumerate(scales) if scale]
    if len(kept) == len(x):
        return _add_tiled(x, norm, branch, scales[0])
    if not kept:
        return x + branch(norm(x[:0])).sum()  # Adds zero, and gives DDP a gradient for every weight.
    samples = list(x.unbind())
    updated = _add_tiled(torch.stack([samples[index] for index in kept]), norm, branch, scales[kept[0]])
    for index, sample in zip(kept, updated.unbind(), strict=True):
        samples[index] = sample
    return torch.stack(samples)
