"""`F.linear` for eager CPU work, by whichever of torch's routes is fastest for the processor and the shape."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import private

# F.linear's float32 goes to MKL, which leaves AVX-512 unused on AMD processors. With AVX2 alone, MKL beats oneDNN.
_PREFERS_ONEDNN = private.has_onednn_linear() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_HAS_MKL = torch.backends.mkl.is_available()
# Below this many multiply-adds, oneDNN's set-up costs more than it gains.
_MIN_ONEDNN_WORK = 1 << 21
_FEW_ROWS = 256
_LARGE_WEIGHT = 1 << 18
_BLOCK_WIDTHS = range(192, 47, -16)


def _on_onednn(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    return private.onednn_linear(x, weight, None if bias is None else bias.contiguous(), gelu)


def _in_blocks(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On few rows MKL's time goes into packing the weight. A thread's own block of it stays in that core's cache."""
    threads = torch.get_num_threads()
    width = next((width for width in _BLOCK_WIDTHS if len(weight) % (threads * width) == 0), None)
    if width is None:
        return F.linear(x, weight, bias)
    blocks = weight.unflatten(0, (-1, width))
    products = torch.bmm(x.reshape(1, -1, x.shape[-1]).expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1)
    out = x.new_empty(*x.shape[:-1], len(weight))
    torch.add(products, 0 if bias is None else bias.reshape(-1, width), out=out.view(products.shape))
    return out


def _has_own_routes(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """They have no gradients. In 16 bits F.linear is oneDNN already, and weights elsewhere must get torch's error."""
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias)):
        return False
    concrete = private.is_concrete(x) and (type(weight) is not Tensor or private.is_concrete(weight))
    return concrete and x.dtype == weight.dtype == torch.float32 and weight.is_cpu


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """`gelu` works in place, so it is for inference."""
    on_onednn = _PREFERS_ONEDNN and x.numel() * len(weight) >= _MIN_ONEDNN_WORK and torch.backends.mkldnn.enabled
    if on_onednn and _has_own_routes(x, weight, bias):
        return _on_onednn(x, weight, bias, gelu)
    in_blocks = _HAS_MKL and weight.numel() >= _LARGE_WEIGHT and 0 < x.numel() <= _FEW_ROWS * x.shape[-1]
    x = _in_blocks(x, weight, bias) if in_blocks and _has_own_routes(x, weight, bias) else F.linear(x, weight, bias)
    return torch.ops.aten.gelu_(x) if gelu else x


def _summed_products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, contiguous."""
    if not (_PREFERS_ONEDNN and left.dtype == torch.float32):
        return left.T @ right
    # The left operand gets copied, so put the narrower one there, unless the result is the larger copy.
    flip = right.shape[1] < left.shape[1] < len(right)
    return linear(right.T, left.T).T.contiguous() if flip else linear(left.T, right.T)


def weight_gradient(weight: Tensor, grad_rows: Tensor, rows: Tensor) -> Tensor:
    """In the weight's own layout, as fused optimizers read both as flat arrays."""
    return _summed_products(grad_rows, rows) if weight.is_contiguous() else _summed_products(rows, grad_rows).T
