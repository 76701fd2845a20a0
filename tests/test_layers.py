"""IPSA and CPSA against PyTorch's multi-head attention, window by window."""

import random

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.models.swin_transformer import window_partition, window_reverse
from torch import nn

from timm_cat import CPSA, IPSA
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


@pytest.mark.parametrize("window", [(1, 1), (7, 7), (2, 5)])
def test_the_relative_bias_is_timms(window):
    ours, timms = dense(IPSA(6, 3, window)).rel_pos, timm.layers.RelPosBias(window, 3)
    timms.load_state_dict(ours.state_dict())
    close(ours.get_bias(), timms.get_bias(), 0)


@pytest.mark.parametrize(("old", "new"), [((7, 7), (12, 12)), ((2, 3), (5, 4)), ((1, 1), (3, 3))])
def test_cpsa_with_a_larger_window_gives_the_enlarged_result(old, new):
    def enlarged(x):
        windows = window_partition(x, old).permute(0, 3, 1, 2)
        windows = F.interpolate(windows, new, mode="bicubic", antialias=True).permute(0, 2, 3, 1)
        return window_reverse(windows.contiguous(), new, 2 * new[0], 3 * new[1])

    layer, x = dense(CPSA(old)), torch.randn(2, 2 * old[0], 3 * old[1], 4)
    expected = enlarged(layer(x))
    layer.set_window_size(new)
    close(layer(enlarged(x)), expected, 1e-5)


@pytest.mark.parametrize(("old", "new"), [(7, 12), (7, 4), (7, 1), (2, 3)])
def test_ipsa_with_another_window_has_the_bias_of_timms_swin(old, new):
    ours, timms = dense(IPSA(6, 3, old)), timm.models.swin_transformer.WindowAttention(6, 3, window_size=old)
    timms.relative_position_bias_table.data.copy_(ours.rel_pos.relative_position_bias_table)
    ours.set_window_size(new), timms.set_window_size((new, new))
    close(ours.rel_pos.relative_position_bias_table, timms.relative_position_bias_table, 1e-6)


def test_a_window_of_one_token_grows():
    layer = dense(IPSA(6, 3, 1))
    before = layer.rel_pos.get_bias()
    layer.set_window_size(4)
    close(layer.rel_pos.get_bias(), before.expand(1, 3, 16, 16), 1e-6)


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
