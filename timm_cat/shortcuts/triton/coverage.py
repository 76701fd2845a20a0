"""Which calls the kernels take. All others stay on the default route."""

import importlib.util
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...layers import IPSA
from ..algebra import Algebra
from .self_check import check_kernel

MAX_WINDOW_TOKENS = 64
MAX_HEAD_DIM = 64

_logger = logging.getLogger("timm_cat")


def _can_run(device: torch.device, dtype: torch.dtype) -> bool:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return dtype in (torch.float32, torch.float16)  # The interpreter gets bfloat16 wrong.
    return (
        dtype in (torch.float32, torch.float16, torch.bfloat16)
        and device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


@cache
def _passes_check(device: torch.device, dtype: torch.dtype, window_size: tuple[int, int], head_dim: int | None) -> bool:
    try:
        if importlib.util.find_spec("triton") is None:
            raise ImportError("Triton is not installed")
        # A new thread is outside the caller's autocast, no_grad, checkpointing and tracing.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(check_kernel, device, dtype, window_size, head_dim).result()
    except Exception as error:
        kind = "IPSA" if head_dim else "CPSA"
        _logger.warning("%s takes the default route in %s, as its kernel failed its check: %s", kind, dtype, error)
        return False
    return True


@torch.compiler.assume_constant_result
def _is_proven(device: torch.device, dtype: torch.dtype, p: int, q: int, head_dim: int | None) -> bool:
    return _can_run(device, dtype) and _passes_check(device, dtype, (p, q), head_dim)


def covers(attn: Any, x: Tensor) -> bool:
    """Whether a kernel takes this layer on these tokens. Each case first checks itself, once."""
    p, q = attn.window_size
    head_dim = attn.qkv.weight.shape[0] // (3 * attn.num_heads) if type(attn) is IPSA else None
    return (
        not torch.onnx.is_in_onnx_export()
        and p * q <= MAX_WINDOW_TOKENS
        and (head_dim is None or (head_dim <= MAX_HEAD_DIM and attn.scale == head_dim**-0.5))
        and _is_proven(x.device, Algebra(x).dtype or x.dtype, p, q, head_dim)
    )
