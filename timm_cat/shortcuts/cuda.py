"""The default route on CUDA: PyTorch's fused attention, wherever it moves fewer bytes than plain products."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.attention import FEW_TOKENS
from ..layers.shapes import surely
from .algebra import Algebra, Normalise, attend_by_products

MAX_BATCH = 65535  # The most that the fused kernels' grids take.
_CUDNN_SWITCH = threading.Lock()


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """It builds a plan for every new size, and a detector's images all differ. The user's other choices stand."""
    with _CUDNN_SWITCH:
        enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(enabled)


def _aligned(x: Tensor) -> Tensor:
    """The fused kernels take heads, and rows of the bias, in multiples of 8."""
    return F.pad(x, [0, 8 - x.shape[-1] % 8]) if x.shape[-1] % 8 else x


class Cuda(Algebra):
    def normalise(self, norm: Any, x: Tensor) -> Normalise:
        # The kernel sums in float32 anyway, so 16-bit tokens need not be copied up and down as autocast would.
        function, *weights = super().normalise(norm, x)
        return Normalise(function, *(self.cast(each) if x.dtype == self.dtype else each for each in weights))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
        # IPSA's 49 tokens nearly fill the 64-wide tile of the one fused kernel that takes a bias.
        if bias is None and surely(k.shape[2] <= FEW_TOKENS):
            return attend_by_products(q, k, v, bias, scale)
        keys = _aligned(k)
        inputs = _aligned(q), keys, keys if v is k else _aligned(v)
        if bias is not None:
            bias = _aligned(bias)[..., : bias.shape[-1]]
        with nullcontext() if torch.compiler.is_compiling() else _without_cudnn():
            if q.shape[0] <= MAX_BATCH:
                mixed = F.scaled_dot_product_attention(*inputs, bias, scale=scale)
            else:
                parts = zip(*(tensor.split(MAX_BATCH) for tensor in inputs), strict=True)
                mixed = torch.cat([F.scaled_dot_product_attention(a, b, c, bias, scale=scale) for a, b, c in parts])
        return mixed[..., : v.shape[-1]] if v.shape[-1] % 8 else mixed
