"""Blocks for weights that will never change: norms and scales folded into the products, and no needless copies.

They hold tokens as (rows, tokens, channels), the only shape whose LayerNorm OpenVINO runs as one kernel.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import CPSA, IPSA
from ..layers.shapes import crop_like, pad_to_multiple, surely
from ..models.cat import Block, Stage
from ..models.vit import ClassicBlock, ClassicViT
from ..shortcuts import guard, private
from ..shortcuts.algebra import Window, as_map, as_windows, fills_windows, fold
from ..shortcuts.blocks import CAT_CHILDREN
from ..shortcuts.class_token import reads_only_class_token


class _Layout:
    """A ViT's tokens are one window."""

    def windows(self, tokens: Tensor) -> Tensor:
        return tokens

    def tokens(self, windows: Tensor) -> Tensor:
        return windows


class _Tiled(_Layout):
    """A map that its windows cover exactly stays window by window for the whole stage."""

    def __init__(self, x: Tensor, window: Window) -> None:
        self.like, self.window = x, window

    def enter(self, x: Tensor) -> Tensor:
        return as_windows(x, self.window)

    def leave(self, tokens: Tensor) -> Tensor:
        return as_map(tokens, self.window, self.like.shape)


class _Padded(_Tiled):
    """Any other is padded for each attention alone, so that no product is spent on the padding."""

    def enter(self, x: Tensor) -> Tensor:
        return x.flatten(1, 2)

    def leave(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(1, self.like.shape[1:3])

    def windows(self, tokens: Tensor) -> Tensor:
        padded = pad_to_multiple(self.leave(tokens), self.window)
        self.padded_shape = padded.shape
        return as_windows(padded, self.window)

    def tokens(self, windows: Tensor) -> Tensor:
        return self.enter(crop_like(as_map(windows, self.window, self.padded_shape), self.like))


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = (nn.Parameter(tensor.contiguous(), False) for tensor in (weight, bias))
    return layer


def _bias_of(layer: Any) -> Tensor:
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias


def _with_norm_folded(norm: Any, weight: Tensor, bias: Tensor | float) -> nn.Linear:
    shift = weight.new_zeros(weight.shape[1]) if norm.bias is None else norm.bias
    return _linear(weight if norm.weight is None else weight * norm.weight, weight @ shift + bias)


def _bare(norm: Any) -> nn.LayerNorm:
    return nn.LayerNorm(norm.normalized_shape, norm.eps, elementwise_affine=False)


class _WithinWindows(nn.Module):
    """Softmax ignores the key bias, and the value bias joins the output's, so a padded token is all zeros."""

    def __init__(self, norm: Any, attn: Any) -> None:
        super().__init__()
        (wq, wk, wv), (bq, _, bv) = attn.qkv.weight.chunk(3), _bias_of(attn.qkv).chunk(3)
        is_ipsa = isinstance(attn, IPSA)
        scale = attn.scale if is_ipsa else attn.head_dim**-0.5  # timm's fused attention does not read `scale`.
        self.norm, self.heads = _bare(norm), attn.num_heads
        self.q = _with_norm_folded(norm, wq * scale, bq * scale)
        self.k, self.v = _with_norm_folded(norm, wk, 0), _with_norm_folded(norm, wv, 0)
        self.proj = _linear(attn.proj.weight, attn.proj(bv))
        self.bias = nn.Buffer(attn.rel_pos.get_bias()) if is_ipsa else None

    def forward(self, x: Tensor, layout: _Layout) -> Tensor:
        x = self.norm(x)
        q, k, v = (layout.windows(layer(x)).unflatten(2, (self.heads, -1)) for layer in (self.q, self.k, self.v))
        scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1)
        mixed = (scores if self.bias is None else scores + self.bias).softmax(-1) @ v.transpose(1, 2)
        return self.proj(layout.tokens(mixed.transpose(1, 2).flatten(2)))


class _AcrossWindows(nn.Module):
    def __init__(self, norm: Any, attn: CPSA) -> None:
        super().__init__()
        self.norm = norm
        self.query_weight, self.query_bias, self.out_weight, self.out_bias = map(nn.Buffer, fold(attn))

    def forward(self, x: Tensor, layout: _Tiled) -> Tensor:
        windows = layout.windows(self.norm(x)).unflatten(0, (layout.like.shape[0], -1)).permute(0, 3, 1, 2)
        if not surely(windows.shape[2] == 1):  # A lone window attends to itself with weight 1.
            windows = (F.linear(windows, self.query_weight, self.query_bias) @ windows.mT).softmax(-1) @ windows
        return layout.tokens(F.linear(windows, self.out_weight, self.out_bias).permute(0, 2, 3, 1).flatten(0, 1))


class FrozenBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.attn = (_AcrossWindows if isinstance(block.attn, CPSA) else _WithinWindows)(block.norm1, block.attn)
        self.norm2, self.mlp = _bare(block.norm2), copy.deepcopy(block.mlp)  # Blocks may share one.
        self.mlp.fc1 = _with_norm_folded(block.norm2, block.mlp.fc1.weight, _bias_of(block.mlp.fc1))

    def forward(self, x: Tensor, layout: _Layout | None = None) -> Tensor:
        x = x + self.attn(x, layout or _Layout())
        return x + self.mlp(self.norm2(x))


class _StageBlocks(nn.Module):
    def __init__(self, blocks: list[Any]) -> None:
        super().__init__()
        self.window = blocks[0].attn.window_size
        self.blocks = nn.ModuleList(map(FrozenBlock, blocks))

    def forward(self, x: Tensor) -> Tensor:
        layout = (_Tiled if fills_windows(x, self.window) else _Padded)(x, self.window)
        x = layout.enter(x)
        for block in self.blocks:
            x = block(x, layout)
        return layout.leave(x)


def _freeze_stage(stage: Any) -> None:
    if not all(guard.is_plain(chain, nn.Sequential) for chain in (stage.blocks, *stage.blocks.children())):
        return
    blocks = [block for cab in stage.blocks for block in cab]
    if all(guard.is_plain(block, Block) and guard.has_known_children(block, CAT_CHILDREN) for block in blocks):
        if len({block.attn.window_size for block in blocks}) == 1:
            stage.blocks, stage.grad_checkpointing = _StageBlocks(blocks), False


def _freeze_vit(vit: Any) -> None:
    vit.grad_checkpointing = False
    for index, block in enumerate(vit.blocks[:-1] if reads_only_class_token(vit) else vit.blocks):
        if guard.is_known(block, (ClassicBlock,), vit):
            vit.blocks[index] = FrozenBlock(block)


@torch.no_grad()
def freeze_(model: nn.Module) -> None:
    """Rewrites an evaluating model in place. What has a hook or an edit of the user's stays as it is."""
    for module in list(model.modules()) if private.AVAILABLE else ():
        if type(module) is Stage:
            _freeze_stage(module)
        elif type(module) is ClassicViT:
            _freeze_vit(module)
    model.eval()
