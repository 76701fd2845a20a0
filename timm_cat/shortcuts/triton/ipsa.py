"""IPSA between its two linear layers. A program holds one head of one window whole."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import dot, load_matrix, locate, store_matrix, tile_size

# Each backward program sums the bias's gradient over its share of the windows, so there are no atomics.
_BACKWARD_PROGRAMS = 2048
QUERIES, KEYS, VALUES = (tl.constexpr(bit) for bit in (1, 2, 4))


@triton.jit
def _window(
    qkv: tl.tensor,
    qkv_bias: tl.tensor,
    biases: tl.tensor,
    window: tl.tensor,
    head: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    P: tl.constexpr,
    Q: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A window's queries, keys, values and attention weights; then its tokens, its channels and their mask."""
    per_image = tl.cdiv(height, P) * tl.cdiv(width, Q)
    cells, features = tl.arange(0, TOKENS), tl.arange(0, FEATURES)[None, :]
    token, present = locate(window // per_image, window % per_image, cells[:, None], height, width, P, Q)
    channel, mask = head * DIM + features, present & (features < DIM)
    source = qkv + token * (3 * HEADS * DIM) + channel
    q = tl.load(source, mask, 0.0)
    # A padded token is zero, so its key and value are the layer's bias.
    k = tl.load(source + HEADS * DIM, mask, 0.0)
    k = tl.where(present, k, tl.load(qkv_bias + HEADS * DIM + channel, features < DIM, 0.0))
    v = tl.load(source + 2 * HEADS * DIM, mask, 0.0)
    v = tl.where(present, v, tl.load(qkv_bias + 2 * HEADS * DIM + channel, features < DIM, 0.0))

    bias = load_matrix(biases + head * (P * Q * P * Q), P * Q, TOKENS).to(tl.float32)
    scores = tl.where(cells[None, :] < P * Q, dot(q, tl.trans(k)) * DIM**-0.5 + bias, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    return q, k, v, weights / tl.sum(weights, 1)[:, None], token, channel, mask


@triton.jit
def forward_kernel(
    qkv: tl.tensor,
    qkv_bias: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    P: tl.constexpr,
    Q: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    window, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    _q, _k, v, weights, token, channel, mask = _window(
        qkv, qkv_bias, biases, window, head, height, width, HEADS, DIM, P, Q, TOKENS, FEATURES
    )
    tl.store(out + token * (HEADS * DIM) + channel, dot(weights.to(v.dtype), v), mask)


@triton.jit
def backward_kernel(
    grad_out: tl.tensor,
    qkv: tl.tensor,
    qkv_bias: tl.tensor,
    biases: tl.tensor,
    grad_qkv: tl.tensor,
    grad_qkv_bias: tl.tensor,
    grad_biases: tl.tensor,
    windows: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    P: tl.constexpr,
    Q: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    share, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    grad_bias = tl.zeros((TOKENS, TOKENS), tl.float32)
    grad_padded_k = tl.zeros((FEATURES,), tl.float32)
    grad_padded_v = tl.zeros((FEATURES,), tl.float32)
    for window in tl.range(share, windows, tl.num_programs(0) // HEADS, disable_licm=True):
        q, k, v, weights, token, channel, mask = _window(
            qkv, qkv_bias, biases, window, head, height, width, HEADS, DIM, P, Q, TOKENS, FEATURES
        )
        grad = tl.load(grad_out + token * (HEADS * DIM) + channel, mask, 0.0)
        target = grad_qkv + token * (3 * HEADS * DIM) + channel
        grad_weights = dot(grad, tl.trans(v))
        grad_scores = weights * (grad_weights - tl.sum(grad_weights * weights, 1)[:, None])
        grad_products = (grad_scores * DIM**-0.5).to(q.dtype)
        if QUERIES & PARTS:
            grad_bias += grad_scores
            tl.store(target, dot(grad_products, k), mask)
        if KEYS & PARTS:
            grad_k = dot(tl.trans(grad_products), q)
            tl.store(target + HEADS * DIM, grad_k, mask)
            grad_padded_k += tl.sum(tl.where(mask, 0.0, grad_k), 0)
        if VALUES & PARTS:
            grad_v = dot(tl.trans(weights.to(q.dtype)), grad)
            tl.store(target + 2 * HEADS * DIM, grad_v, mask)
            grad_padded_v += tl.sum(tl.where(mask, 0.0, grad_v), 0)

    features = tl.arange(0, FEATURES)
    sums = grad_qkv_bias + share * (3 * HEADS * DIM) + head * DIM + features
    if QUERIES & PARTS:
        store_matrix(grad_biases + tl.program_id(0) * (P * Q * P * Q), grad_bias, P * Q, TOKENS)
    if KEYS & PARTS:
        tl.store(sums + HEADS * DIM, grad_padded_k, features < DIM)
    if VALUES & PARTS:
        tl.store(sums + 2 * HEADS * DIM, grad_padded_v, features < DIM)


def settings(qkv: Tensor, heads: int, p: int, q: int) -> dict[str, Any]:
    dim = qkv.shape[3] // (3 * heads)
    sizes = {"HEADS": heads, "DIM": dim, "P": p, "Q": q, "TOKENS": tile_size(p * q), "FEATURES": tile_size(dim)}
    warps = 8 if qkv.dtype == torch.float32 else 4
    return {"height": qkv.shape[1], "width": qkv.shape[2], **sizes, "num_warps": warps, "num_stages": 1}


def _windows(qkv: Tensor, p: int, q: int) -> int:
    return len(qkv) * triton.cdiv(qkv.shape[1], p) * triton.cdiv(qkv.shape[2], q)


def forward(qkv: Tensor, qkv_bias: Tensor, bias: Tensor, p: int, q: int) -> Tensor:
    out = qkv.new_empty(*qkv.shape[:3], qkv.shape[3] // 3)
    forward_kernel[(_windows(qkv, p, q) * len(bias),)](qkv, qkv_bias, bias, out, **settings(qkv, len(bias), p, q))
    return out


def backward(grad: Tensor, qkv: Tensor, qkv_bias: Tensor, bias: Tensor, p: int, q: int) -> list[Tensor]:
    windows, heads = _windows(qkv, p, q), len(bias)
    shares = min(windows, triton.cdiv(_BACKWARD_PROGRAMS, heads))
    grad_qkv = torch.empty_like(qkv)
    sums = [tensor.new_zeros(shares, *tensor.shape, dtype=torch.float32) for tensor in (qkv_bias, bias)]
    inputs = grad, qkv, qkv_bias, bias, grad_qkv, *sums, windows
    # A float32 operand takes four times the registers of a 16-bit one, so each gradient then gets its own launch.
    for parts in (QUERIES, KEYS, VALUES) if qkv.dtype == torch.float32 else (QUERIES | KEYS | VALUES,):
        backward_kernel[(shares * heads,)](*inputs, **settings(qkv, heads, p, q), PARTS=parts.value)
    return [grad_qkv, sums[0].sum(0).to(qkv_bias.dtype), sums[1].sum(0).to(bias.dtype)]
