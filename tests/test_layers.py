"""IPSA and CPSA against PyTorch's multi-head attention, window by window."""

import random

import pytest
import torch
import torch.nn.functional as F
from timm.models.swin_transformer import window_partition, window_reverse
from torch import nn

from timm_cat import CPSA, IPSA
from timm_cat.layers.attention import attend_aligned
from timm_cat.layers.positions import resize_grid

from .support import close, dense


def as_torch_attention(layer):
    peer = nn.MultiheadAttention(layer.proj.in_features, layer.num_heads, batch_first=True)
    peer.in_proj_weight, peer.in_proj_bias = layer.qkv.weight, layer.qkv.bias
    peer.out_proj.weight, peer.out_proj.bias = layer.proj.weight, layer.proj.bias
    return peer


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", [IPSA, CPSA])
def test_against_multihead_attention(kind, seed):
    between = random.Random(seed).randint
    p, q, heads, height, width = between(1, 5), between(1, 5), between(1, 3), between(1, 14), between(1, 14)
    x = torch.randn(2, height, width, 4 * heads)
    layer = dense(IPSA(4 * heads, heads, (p, q)) if kind is IPSA else CPSA((p, q)))
    padded = F.pad(x, [0, 0, 0, -width % q, 0, -height % p])
    windows, peer = window_partition(padded, (p, q)).flatten(1, 2), as_torch_attention(layer)
    if kind is IPSA:
        mixed = peer(windows, windows, windows, attn_mask=layer.rel_pos.get_bias()[0].repeat(len(windows), 1, 1))[0]
    else:
        channels = windows.unflatten(0, (2, -1)).permute(0, 3, 1, 2).flatten(0, 1)
        mixed = peer(channels, channels, channels)[0].unflatten(0, (2, -1)).permute(0, 2, 3, 1).flatten(0, 1)
    expected = window_reverse(mixed.unflatten(1, (p, q)).contiguous(), (p, q), *padded.shape[1:3])
    close(layer(x), expected[:, :height, :width], 1e-5)


@pytest.mark.parametrize(("features", "biased"), [(49, False), (32, True), (5, True)])
def test_attention_in_cudas_layout_and_batch_limit(features, biased):
    q, k, v = inputs = torch.randn(3, 11, 2, 49, features, requires_grad=True)
    bias = torch.randn(1, 2, 49, 49) if biased else None
    outputs = (
        attend_aligned(q, k, v, bias, 0.2, 0.0, max_batch=4),
        F.scaled_dot_product_attention(q, k, v, bias, scale=0.2),
    )
    close(*outputs, 1e-5)
    close(*(torch.autograd.grad(output.square().sum(), inputs, retain_graph=True) for output in outputs))


@pytest.mark.parametrize("size", [(1, 1), (3, 20), (9, 5), (30, 31)])
def test_antialiased_resize_is_pytorchs(size):
    table = torch.randn(1, 9, 14, 4)
    expected = F.interpolate(table.permute(0, 3, 1, 2), size, mode="bicubic", antialias=True).permute(0, 2, 3, 1)
    close(resize_grid(table, *size, antialias=True), expected, 1e-5)


def test_bad_tokens():
    with pytest.raises(ValueError, match=r"\(batch, height, width, 8\)"):
        IPSA(8, 2)(torch.zeros(1, 8, 7, 7))
    with pytest.raises(ValueError, match="batch, height, width, channels"):
        CPSA()(torch.zeros(1, 49, 8))
