"""`F.linear` for eager CPU work, by whichever of torch's routes is fastest for the processor and the shape."""

import torch
import torch.nn.functional as F
from torch import Tensor

# F.linear's float32 goes to MKL, which leaves AVX-512 unused on AMD processors. With AVX2 alone, MKL beats oneDNN.
_PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_HAS_MKL = torch.backends.mkl.is_available()
# Below this many multiply-adds, oneDNN's set-up costs more than it gains.
_MIN_ONEDNN_WORK = 1 << 21
_FEW_ROWS = 256
_LARGE_WEIGHT = 1 << 18
_BLOCK_WIDTHS = range(192, 47, -16)


def is_float32(x: Tensor, weight: Tensor) -> bool:
    """And on the CPU: weights elsewhere must get torch's own error."""
    return x.dtype == weight.dtype == torch.float32 and weight.is_cpu and not torch.is_autocast_enabled("cpu")


def _on_onednn(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu" if gelu else "none", [], "none")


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


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias)):
        x = F.linear(x, weight, bias)
        return F.gelu(x) if gelu else x
    if _PREFERS_ONEDNN:
        if x.numel() * weight.shape[0] >= _MIN_ONEDNN_WORK and is_float32(x, weight) and torch.backends.mkldnn.enabled:
            return _on_onednn(x, weight, bias, gelu)
    in_blocks = _HAS_MKL and weight.numel() >= _LARGE_WEIGHT and 0 < x.numel() <= _FEW_ROWS * x.shape[-1]
    x = _in_blocks(x, weight, bias) if in_blocks and is_float32(x, weight) else F.linear(x, weight, bias)
    return torch._C._nn.gelu_(x) if gelu else x  # type: ignore[attr-defined]


def weight_gradient(grad_rows: Tensor, rows: Tensor) -> Tensor:
    if not _PREFERS_ONEDNN:
        return grad_rows.T @ rows
    # The left operand gets copied, so put the narrower one there, unless the result is the larger copy.
    flip = rows.shape[1] < grad_rows.shape[1] < len(rows)
    return linear(rows.T, grad_rows.T).T if flip else linear(grad_rows.T, rows.T)
