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
from .projection import layer_norm, project, project_normalised
from .shapes import ceil_div, crop_like, pad_to_multiple

# Values in a tile of the residual stream. Its temporaries, up to four times as large, stay in the cache and below
# the size at which the allocator maps fresh pages.
_TILE_VALUES = 5 << 17
# Every tile reads all the weights, and in training writes their gradients, so wide layers take more than that.
_MIN_TILE_TOKENS = 1600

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
    fc1, fc2 = mlp.fc1, mlp.fc2
    if torch.is_grad_enabled():
        return project(fc2.weight, fc2.bias, F.gelu, project_normalised(fc1, norm, x))
    hidden = linear(layer_norm(norm.eps, x, norm.weight, norm.bias), fc1.weight, fc1.bias, gelu=True)
    return linear(hidden, fc2.weight, fc2.bias)


def _attend_in_rows(heads: int, qkv: Tensor, bias: Tensor | None = None) -> Tensor:
    """Attention among the tokens of each row of (rows, tokens, 3 × dim), with no copy."""
    q, k, v = qkv.view(*qkv.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4).unbind()
    if bias is not None and not torch.is_grad_enabled():
        bias = bias.detach()  # A bias that requires grad rules out the flash kernel.
    return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)


def _as_windows(x: Tensor, p: int, q: int) -> Tensor:
    """To (windows, tokens, dim). einops' layers work out their shapes anew on each call, which shows at batch 1."""
    return x.reshape(-1, p, x.shape[2] // q, q, x.shape[3]).transpose(1, 2).reshape(-1, p * q, x.shape[3])


def _as_map(windows: Tensor, p: int, q: int, height: int, width: int) -> Tensor:
    dim = windows.shape[2]
    return windows.view(-1, width // q, p, q, dim).transpose(1, 2).reshape(-1, height, width, dim)


def _ipsa(attn: IPSA, norm: nn.LayerNorm, x: Tensor) -> Tensor:
    (p, q), (_, height, width, _) = attn.window_size, x.shape
    attend, proj = partial(_attend_in_rows, attn.num_heads), attn.proj
    if not (height % p or width % q):
        # Grouping the tokens copies a third as much as grouping their queries, keys and values.
        qkv = project_normalised(attn.qkv, norm, _as_windows(x, p, q))
        return _as_map(project(proj.weight, proj.bias, attend, qkv, attn.rel_pos.get_bias()), p, q, height, width)

    def attend_padded(qkv: Tensor, qkv_bias: Tensor | None, position_bias: Tensor) -> Tensor:
        padded = pad_to_multiple(qkv, (p, q))
        if qkv_bias is not None:
            # A padded token is zero, so its query, key and value are the layer's bias.
            padded[:, height:] = qkv_bias
            padded[:, :, width:] = qkv_bias
        mixed = attend(_as_windows(padded, p, q), position_bias)
        return crop_like(_as_map(mixed, p, q, *padded.shape[1:3]), qkv).contiguous()

    qkv = project_normalised(attn.qkv, norm, x)
    return project(proj.weight, proj.bias, attend_padded, qkv, attn.qkv.bias, attn.rel_pos.get_bias())


def _cpsa(attn: CPSA, norm: nn.LayerNorm, x: Tensor) -> Tensor:
    folded = attn.fold()

    def mix(channels: Tensor) -> Tensor:
        windows = attn.group(pad_to_multiple(channels, attn.window_size)).contiguous()
        mixed = project(
            folded.out_weight, folded.out_bias, attn.mix_folded, windows, folded.query_weight, folded.query_bias
        )
        return crop_like(attn.ungroup(mixed), channels)

    # Sixteen channels fill a cache line.
    step = 16 * ceil_div(_TILE_VALUES, 16 * x[..., 0].numel())
    return _in_tiles(mix, norm(x), {3: step})


def _self_attention(attn: Any, norm: nn.LayerNorm, x: Tensor) -> Tensor:
    mixed, proj = _attend_in_rows(attn.num_heads, project_normalised(attn.qkv, norm, x)), attn.proj
    return project(proj.weight, proj.bias, Tensor.contiguous, mixed)


_BRANCHES: dict[type, Callable[[Any, Any, Tensor], Tensor]] = {
    Mlp: _mlp,
    IPSA: _ipsa,
    CPSA: _cpsa,
    Attention: _self_attention,
}
_USUAL_PARTS = {
    **dict.fromkeys(("qkv", "proj", "fc1", "fc2"), nn.Linear),
    **dict.fromkeys(("q_norm", "k_norm", "norm"), nn.Identity),
    "act": nn.GELU,
}


def _has_shortcut(norm: nn.Module, branch: Any, drop_path: nn.Module) -> bool:
    if type(branch) not in _BRANCHES or type(norm) is not nn.LayerNorm or not is_stock(norm, branch, drop_path):
        return False
    parts = branch._modules  # Several times faster than attribute access, which shows at batch 1.
    for name, kind in _USUAL_PARTS.items():
        if name in parts and type(parts[name]) is not kind:
            return False
    if type(drop_path) not in (DropPath, nn.Identity):
        return False
    if type(branch) is Mlp:
        return parts["act"].approximate == "none"
    return branch.fused_attn and not vars(branch).get("use_kernels")


def _add_tiled(x: Tensor, norm: nn.Module, branch: nn.Module, scale: float) -> Tensor:
    run = partial(_BRANCHES[type(branch)], branch, norm)

    def add(tile: Tensor) -> Tensor:
        update = run(tile)
        if torch.is_grad_enabled() or scale != 1 or update.dtype != tile.dtype or not update.is_contiguous():
            return torch.add(tile, update, alpha=scale)
        return update.add_(tile)

    tokens = max(_TILE_VALUES // x.shape[-1], _MIN_TILE_TOKENS)
    if x.numel() <= tokens * x.shape[-1]:
        return add(x)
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
    if not x.shape[0] or not _has_shortcut(norm, branch, drop_path):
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
