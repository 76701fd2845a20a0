"""A block's residual branches with the fewest products and copies, in operators that every compiler takes.

Each builder reads its module once, and returns a function of the tokens that holds values and no module. Nothing is
kept between calls, so weights may change in any way. The routes for each device refine this class.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import Attention, DropPath, Mlp
from torch import Tensor, nn

from ..layers import CPSA, IPSA
from ..layers.attention import FEW_TOKENS
from ..layers.shapes import crop_like, pad_to_multiple, surely

Branch = Callable[[Tensor], Tensor]
Window = tuple[int, int]


class Weights(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Normalise(NamedTuple):
    """A LayerNorm as `function(x, weight, bias)`, which a route may run again in the backward pass."""

    function: Callable[..., Tensor]
    weight: Tensor | None
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x, self.weight, self.bias)


def fold(attn: CPSA) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """CPSA's four projections and its scale as a query layer and an output layer: the tokens are keys and values.

    The key bias shifts a whole row of scores, which softmax ignores. The value bias joins the output's.
    """
    wq, wk, wv = attn.qkv.weight.chunk(3)
    bq, _, bv = (attn.qkv.weight.new_zeros(3 * len(wq)) if attn.qkv.bias is None else attn.qkv.bias).chunk(3)
    wk = wk * attn.scale
    return wk.T @ wq, bq @ wk, attn.proj.weight @ wv, F.linear(bv, attn.proj.weight, attn.proj.bias)


def attend_by_products(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    scores = (q if scale == 1 else q * scale) @ k.mT
    return (scores if bias is None else scores + bias).softmax(dim=-1) @ v


def _layer_norm(eps: float, dtype: torch.dtype | None, x: Tensor, weight: Any, bias: Any) -> Tensor:
    return torch.layer_norm(x, x.shape[-1:], weight, bias, eps).to(dtype)


def fills_windows(x: Tensor, window: Window) -> bool:
    return surely(x.shape[1] % window[0] == 0) and surely(x.shape[2] % window[1] == 0)


def _tiled(x: Tensor, window: Window) -> Tensor:
    """A view as (batch, window rows, rows, window columns, columns, channels)."""
    batch, height, width, channels = x.shape
    return x.reshape(batch, height // window[0], window[0], width // window[1], window[1], channels)


def as_windows(x: Tensor, window: Window) -> Tensor:
    return _tiled(x, window).transpose(2, 3).reshape(-1, window[0] * window[1], x.shape[3])


def as_map(windows: Tensor, window: Window, shape: torch.Size) -> Tensor:
    (p, q), (batch, height, width, _) = window, shape
    return windows.reshape(batch, height // p, width // q, p, q, -1).transpose(2, 3).reshape(batch, height, width, -1)


class Algebra:
    """Under autocast it makes the casts itself, once for each weight, so a backward pass needs no such context."""

    def __init__(self, x: Tensor) -> None:
        self.device = x.device.type
        autocast = torch.is_autocast_enabled(self.device) and x.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(self.device) if autocast else None

    def cast(self, tensor: Any) -> Any:
        return tensor if tensor is None or self.dtype is None else tensor.to(self.dtype)

    def weights(self, layer: Any) -> Weights:
        return Weights(self.cast(layer.weight), self.cast(layer.bias))

    def normalise(self, norm: Any, x: Tensor) -> Normalise:
        return Normalise(partial(_layer_norm, norm.eps, self.dtype), norm.weight, norm.bias)

    def project(self, layer: Weights, prepare: Callable[..., Tensor], *inputs: Any) -> Tensor:
        return F.linear(prepare(*inputs), layer.weight, layer.bias)

    def project_normalised(self, layer: Weights, norm: Normalise, x: Tensor) -> Tensor:
        return self.project(layer, norm.function, x, norm.weight, norm.bias)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
        if bias is not None or surely(k.shape[2] <= FEW_TOKENS):
            return attend_by_products(q, k, v, bias, scale)
        return F.scaled_dot_product_attention(q, k, v, scale=scale)

    def attend_in_rows(self, heads: int, scale: float, qkv: Tensor, bias: Tensor | None = None) -> Tensor:
        """Among the tokens of each row of (rows, tokens, 3 × dim)."""
        # Unbound first, the three gradients are stacked straight into the layout of `qkv`.
        q, k, v = (part.transpose(1, 2) for part in qkv.unflatten(2, (3, heads, -1)).unbind(2))
        return self.attend(q, k, v, bias, scale).transpose(1, 2).flatten(2)

    def mlp(self, mlp: Any, norm: Normalise) -> Branch:
        fc1, fc2 = self.weights(mlp.fc1), self.weights(mlp.fc2)
        return lambda x: self.project(fc2, F.gelu, self.project_normalised(fc1, norm, x))

    def self_attention(self, attn: Any, norm: Normalise) -> Branch:
        qkv, proj = self.weights(attn.qkv), self.weights(attn.proj)
        # timm's fused attention does not read `scale`.
        attend = partial(self.attend_in_rows, attn.num_heads, attn.head_dim**-0.5)
        return lambda x: self.project(proj, Tensor.contiguous, attend(self.project_normalised(qkv, norm, x)))

    def ipsa(self, attn: Any, norm: Normalise) -> Branch:
        qkv, proj, bias = self.weights(attn.qkv), self.weights(attn.proj), self.cast(attn.rel_pos.get_bias())
        window, attend = attn.window_size, partial(self.attend_in_rows, attn.num_heads, attn.scale)

        def attend_padded(unbiased: Tensor, qkv_bias: Tensor | None, bias: Tensor) -> Tensor:
            # A padded token is zero, so its query, key and value are the layer's bias.
            padded = pad_to_multiple(unbiased, window)
            windows = as_windows(padded if qkv_bias is None else padded.add_(qkv_bias), window)
            return crop_like(as_map(attend(windows, bias), window, padded.shape), unbiased).contiguous()

        def run(x: Tensor) -> Tensor:
            if fills_windows(x, window):
                # Grouping the tokens copies a third as much as grouping their queries, keys and values.
                windows = self.project_normalised(qkv, norm, as_windows(x, window))
                return as_map(self.project(proj, attend, windows, bias), window, x.shape)
            unbiased = self.project_normalised(Weights(qkv.weight, None), norm, x)
            return self.project(proj, attend_padded, unbiased, qkv.bias, bias)

        return run

    def across_windows(self, attn: Any) -> Branch:
        """CPSA on normalised tokens."""
        query_weight, query_bias, out_weight, out_bias = (self.cast(tensor) for tensor in fold(attn))
        window = p, q = attn.window_size

        def mix(windows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            if surely(windows.shape[2] == 1):
                return windows  # A lone window attends to itself with weight 1.
            return self.attend(F.linear(windows, weight, bias), windows, windows, None, 1.0)

        def run(x: Tensor) -> Tensor:
            padded = pad_to_multiple(x, window)
            tiles = _tiled(padded, window).permute(0, 5, 1, 3, 2, 4)
            windows = tiles.contiguous().view(x.shape[0], x.shape[3], -1, p * q)
            mixed = self.project(Weights(out_weight, out_bias), mix, windows, query_weight, query_bias)
            return crop_like(mixed.view(tiles.shape).permute(0, 2, 4, 3, 5, 1).reshape(padded.shape), x)

        return run

    def cpsa(self, attn: Any, norm: Normalise) -> Branch:
        across_windows = self.across_windows(attn)
        return lambda x: across_windows(norm(x))

    def branch(self, module: nn.Module, norm: nn.Module, x: Tensor) -> Branch:
        builders = {Mlp: self.mlp, IPSA: self.ipsa, CPSA: self.cpsa, Attention: self.self_attention}
        return builders[type(module)](module, self.normalise(norm, x))

    def draw_scales(self, drop_path: nn.Module, x: Tensor) -> Tensor | None:
        """Each sample's factor. The module draws them, so a seed gives the same run on every path."""
        if isinstance(drop_path, DropPath) and drop_path.training and drop_path.drop_prob:
            return drop_path(x.new_ones(x.shape[0], *(1,) * (x.dim() - 1), dtype=self.dtype))
        return None

    def add_branch(self, x: Tensor, norm: nn.Module, module: nn.Module, drop_path: nn.Module) -> Tensor:
        """`x + drop_path(module(norm(x)))`."""
        update, scales = self.branch(module, norm, x)(x), self.draw_scales(drop_path, x)
        return x + update if scales is None else torch.addcmul(x, update, scales)

    def without_autocast(self) -> Any:
        return nullcontext() if self.dtype is None else torch.autocast(self.device, enabled=False)

    def block(self, block: Any, x: Tensor) -> Tensor:
        with self.without_autocast():
            x = self.add_branch(x, block.norm1, block.attn, block.drop_path1)
            return self.add_branch(x, block.norm2, block.mlp, block.drop_path2)
