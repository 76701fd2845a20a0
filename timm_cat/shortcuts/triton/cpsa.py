"""All of CPSA, with its projections folded, so that the tokens are the keys and the values.

A tile is (channels, windows, cells). It takes several channels because they are what lies together in memory.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import dot, load_matrix, locate, store_matrix, tile_size

# Each backward program sums the weights' gradients over its share of the tiles, so there are no atomics.
_BACKWARD_PROGRAMS = 1024
# By a value's bytes. Eight 16-bit ones are a thread's widest load. Two in float32 overfill sm_86's shared memory.
_CHANNELS = {2: 8, 4: 1}
WINDOWS = tl.constexpr(16)


@triton.jit
def _place(tile: tl.tensor, shape: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's image and first channel, then its first window. Neighbouring programs share cache lines."""
    _height, _width, channels, windows = shape
    groups, blocks = tl.cdiv(channels, S.CHANNELS), tl.cdiv(windows, WINDOWS)
    return (tile // groups // blocks, tile % groups * S.CHANNELS), tile // groups % blocks * WINDOWS


@triton.jit
def _offsets(place: tl.tuple, first: tl.tensor, shape: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    height, width, channels, _windows = shape
    channel = place[1] + tl.arange(0, S.CHANNELS)[:, None, None]
    window, cell = first + tl.arange(0, WINDOWS)[None, :, None], tl.arange(0, S.CELLS)[None, None, :]
    token, present = locate(place[0], window, cell, height, width, S.P, S.Q)
    return token * channels + channel, present & (channel < channels)


@triton.jit
def _load(x: tl.tensor, place: tl.tuple, first: tl.tensor, shape: tl.tuple, S: tl.constexpr) -> tl.tensor:
    offsets, mask = _offsets(place, first, shape, S)
    return tl.load(x + offsets, mask, 0.0)


@triton.jit
def _row_offsets(place: tl.tuple, first: tl.tensor, shape: tl.tuple, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Into a (batch, channels, windows) tensor."""
    _height, _width, channels, windows = shape
    channel, window = place[1] + tl.arange(0, S.CHANNELS)[:, None], first + tl.arange(0, WINDOWS)[None, :]
    return (place[0].to(tl.int64) * channels + channel) * windows + window, (channel < channels) & (window < windows)


@triton.jit
def _rows(tile: tl.tensor) -> tl.tensor:
    return tl.reshape(tile, (tile.shape[0] * tile.shape[1], tile.shape[2]))


@triton.jit
def _times(tile: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    return tl.reshape(dot(_rows(tile), matrix), tile.shape)


@triton.jit
def _linear(tile: tl.tensor, weight: tl.tensor, bias: tl.tensor, S: tl.constexpr) -> tl.tensor:
    cell = tl.arange(0, S.CELLS)[None, None, :]
    product = _times(tile, tl.trans(load_matrix(weight, S.P * S.Q, S.CELLS)))
    return product + tl.load(bias + cell, cell < S.P * S.Q, 0.0)


@triton.jit
def _products(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return dot(a, tl.trans(b, 0, 2, 1))


@triton.jit
def _scores(queries: tl.tensor, keys: tl.tensor, first: tl.tensor, shape: tl.tuple) -> tl.tensor:
    real = first + tl.arange(0, WINDOWS)[None, None, :] < shape[3]
    return tl.where(real, _products(queries, keys), float("-inf"))


@triton.jit
def _attend(
    queries: tl.tensor, x: tl.tensor, place: tl.tuple, shape: tl.tuple, S: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The mixed windows and each row's log-sum-exp, by online softmax."""
    top = tl.full((S.CHANNELS, WINDOWS), float("-inf"), tl.float32)
    total = tl.zeros((S.CHANNELS, WINDOWS), tl.float32)
    mixed = tl.zeros((S.CHANNELS, WINDOWS, S.CELLS), tl.float32)
    for first in range(0, shape[3], WINDOWS):
        keys = _load(x, place, first, shape, S)
        scores = _scores(queries, keys, first, shape)
        new_top = tl.maximum(top, tl.max(scores, 2))
        weights, fade = tl.exp(scores - new_top[:, :, None]), tl.exp(top - new_top)
        total = total * fade + tl.sum(weights, 2)
        mixed = mixed * fade[:, :, None] + dot(weights.to(keys.dtype), keys)
        top = new_top
    return mixed / total[:, :, None], top + tl.log(total)


@triton.jit
def _softmax_backward(
    scores: tl.tensor, keys: tl.tensor, grad_mixed: tl.tensor, logsumexp: tl.tensor, mean: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The attention weights, and the gradient of the products of queries and keys."""
    weights = tl.exp(scores - logsumexp[:, :, None])
    grad_products = weights * (_products(grad_mixed, keys) - mean[:, :, None])
    return weights.to(keys.dtype), grad_products.to(keys.dtype)


@triton.jit
def forward_kernel(x: tl.tensor, folded: tl.tuple, out: tl.tensor, shape: tl.tuple, S: tl.constexpr) -> None:
    place, first = _place(tl.program_id(0), shape, S)
    offsets, mask = _offsets(place, first, shape, S)
    own = tl.load(x + offsets, mask, 0.0)
    mixed, _ = _attend(_linear(own, folded[0], folded[1], S).to(own.dtype), x, place, shape, S)
    tl.store(out + offsets, _linear(mixed.to(own.dtype), folded[2], folded[3], S), mask)


@triton.jit
def _weight_gradient(grad: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """Not by `dot`: in float32, its three products of this size would not fit the registers."""
    return tl.dot(tl.trans(_rows(grad)), _rows(inputs), input_precision="ieee")


@triton.jit
def _store_sums(grad_weight: tl.tensor, grad_bias: tl.tensor, sums: tl.tuple, S: tl.constexpr) -> None:
    AREA: tl.constexpr = S.P * S.Q
    share, cell = tl.program_id(0), tl.arange(0, S.CELLS)
    store_matrix(sums[0] + share * (AREA * AREA), grad_weight, AREA, S.CELLS)
    tl.store(sums[1] + share * AREA + cell, grad_bias, cell < AREA)


@triton.jit
def output_backward_kernel(
    grad_out: tl.tensor,
    x: tl.tensor,
    folded: tl.tuple,
    statistics: tl.tuple,
    sums: tl.tuple,
    tiles: tl.tensor,
    shape: tl.tuple,
    S: tl.constexpr,
) -> None:
    """The output layer's gradients. Leaves each row's statistics for the next two kernels."""
    grad_weight, grad_bias = tl.zeros((S.CELLS, S.CELLS), tl.float32), tl.zeros((S.CELLS,), tl.float32)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        place, first = _place(tile, shape, S)
        own = _load(x, place, first, shape, S)
        mixed, logsumexp = _attend(_linear(own, folded[0], folded[1], S).to(own.dtype), x, place, shape, S)
        grad = _load(grad_out, place, first, shape, S)
        grad_mixed = _times(grad, load_matrix(folded[2], S.P * S.Q, S.CELLS)).to(own.dtype)
        rows, real = _row_offsets(place, first, shape, S)
        tl.store(statistics[0] + rows, logsumexp, real)
        tl.store(statistics[1] + rows, tl.sum(grad_mixed * mixed, 2), real)
        grad_weight += _weight_gradient(grad, mixed.to(own.dtype))
        grad_bias += tl.sum(_rows(grad.to(tl.float32)), 0)
    _store_sums(grad_weight, grad_bias, sums, S)


@triton.jit
def _query_side(
    grad_out: tl.tensor,
    x: tl.tensor,
    folded: tl.tuple,
    statistics: tl.tuple,
    place: tl.tuple,
    first: tl.tensor,
    shape: tl.tuple,
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile's queries, the gradient of what they mixed, and their statistics. A row past the end gets no weight."""
    own = _load(x, place, first, shape, S)
    queries = _linear(own, folded[0], folded[1], S).to(own.dtype)
    grad = _load(grad_out, place, first, shape, S)
    grad_mixed = _times(grad, load_matrix(folded[2], S.P * S.Q, S.CELLS)).to(own.dtype)
    rows, real = _row_offsets(place, first, shape, S)
    return (
        queries,
        grad_mixed,
        tl.load(statistics[0] + rows, real, float("inf")),
        tl.load(statistics[1] + rows, real, 0.0),
    )


@triton.jit
def query_backward_kernel(
    grad_out: tl.tensor,
    x: tl.tensor,
    folded: tl.tuple,
    grad_x: tl.tensor,
    statistics: tl.tuple,
    sums: tl.tuple,
    tiles: tl.tensor,
    shape: tl.tuple,
    S: tl.constexpr,
) -> None:
    """The query layer's gradients, and the tokens' as queries."""
    grad_weight, grad_bias = tl.zeros((S.CELLS, S.CELLS), tl.float32), tl.zeros((S.CELLS,), tl.float32)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        place, first = _place(tile, shape, S)
        queries, grad_mixed, logsumexp, mean = _query_side(grad_out, x, folded, statistics, place, first, shape, S)
        grad_queries = tl.zeros((S.CHANNELS, WINDOWS, S.CELLS), tl.float32)
        for other in range(0, shape[3], WINDOWS):
            keys = _load(x, place, other, shape, S)
            scores = _scores(queries, keys, other, shape)
            grad_queries += dot(_softmax_backward(scores, keys, grad_mixed, logsumexp, mean)[1], keys)
        grad_bias += tl.sum(_rows(grad_queries), 0)
        rounded = grad_queries.to(queries.dtype)
        offsets, mask = _offsets(place, first, shape, S)
        tl.store(grad_x + offsets, _times(rounded, load_matrix(folded[0], S.P * S.Q, S.CELLS)), mask)
        grad_weight += _weight_gradient(rounded, tl.load(x + offsets, mask, 0.0))
    _store_sums(grad_weight, grad_bias, sums, S)


@triton.jit
def key_backward_kernel(
    grad_out: tl.tensor,
    x: tl.tensor,
    folded: tl.tuple,
    grad_x: tl.tensor,
    statistics: tl.tuple,
    shape: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Adds the tokens' gradients as keys and values."""
    place, first = _place(tl.program_id(0), shape, S)
    offsets, mask = _offsets(place, first, shape, S)
    keys, total = tl.load(x + offsets, mask, 0.0), tl.load(grad_x + offsets, mask, 0.0).to(tl.float32)
    for other in range(0, shape[3], WINDOWS):
        queries, grad_mixed, logsumexp, mean = _query_side(grad_out, x, folded, statistics, place, other, shape, S)
        scores = _scores(queries, keys, first, shape)
        weights, grad_products = _softmax_backward(scores, keys, grad_mixed, logsumexp, mean)
        total += dot(tl.trans(weights, 0, 2, 1), grad_mixed) + dot(tl.trans(grad_products, 0, 2, 1), queries)
    tl.store(grad_x + offsets, total, mask)


class Sizes(NamedTuple):
    P: int
    Q: int
    CELLS: int
    CHANNELS: int


def settings(x: Tensor, p: int, q: int) -> tuple[int, dict[str, Any]]:
    """The number of tiles, and the arguments that every kernel ends with."""
    batch, height, width, channels = x.shape
    windows = triton.cdiv(height, p) * triton.cdiv(width, q)
    together = _CHANNELS[x.element_size()]
    tiles = batch * triton.cdiv(channels, together) * triton.cdiv(windows, WINDOWS.value)
    sizes = Sizes(*map(tl.constexpr, (p, q, tile_size(p * q), together)))
    return tiles, {"shape": (height, width, channels, windows), "S": sizes, "num_warps": 8, "num_stages": 1}


def forward(x: Tensor, *folded: Tensor, p: int, q: int) -> Tensor:
    tiles, options = settings(x, p, q)
    out = torch.empty_like(x)
    forward_kernel[(tiles,)](x, folded, out, **options)
    return out


def backward(grad: Tensor, x: Tensor, *folded: Tensor, p: int, q: int) -> list[Tensor]:
    tiles, options = settings(x, p, q)
    shares = min(tiles, _BACKWARD_PROGRAMS)
    grad_x = torch.empty_like(x)
    statistics = tuple(x.new_empty(len(x), *options["shape"][2:], dtype=torch.float32) for _ in range(2))
    sums = tuple(tensor.new_empty(shares, *tensor.shape, dtype=torch.float32) for tensor in folded)
    output_backward_kernel[(shares,)](grad, x, folded, statistics, sums[2:], tiles, **options)
    query_backward_kernel[(shares,)](grad, x, folded, grad_x, statistics, sums[:2], tiles, **options)
    key_backward_kernel[(tiles,)](grad, x, folded, grad_x, statistics, **options)
    return [grad_x, *(total.sum(0).to(x.dtype) for total in sums)]
