"""Which calls the kernels take. All others stay on the plain path."""

import importlib.util
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from .ops import compute_dtype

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
    from .self_check import check_kernel  # It needs the layers, which need this module.

    try:
        if importlib.util.find_spec("triton") is None:
            raise ImportError("Triton is not installed")
        # A new thread is outside the caller's autocast, no_grad, checkpointing and tracing.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(check_kernel, device, dtype, window_size, head_dim).result()
    except Exception as error:
        kind = "IPSA" if head_dim else "CPSA"
        _logger.warning("%s takes the plain path in %s, as its kernel failed its check: %s", kind, dtype, error)
        return False
    return True


@torch.compiler.assume_constant_result
def _is_proven(device: torch.device, dtype: torch.dtype, p: int, q: int, head_dim: int | None) -> bool:
    return _can_run(device, dtype) and _passes_check(device, dtype, (p, q), head_dim)


def covers(x: Tensor, window_size: tuple[int, int], head_dim: int | None = None) -> bool:
    """Whether CPSA's kernel, or given `head_dim` IPSA's, takes these tokens. Each case first checks itself, once."""
    return (
        isinstance(x, Tensor)
        and not torch.jit.is_tracing()
        and not torch.onnx.is_in_onnx_export()
        and not x.is_meta
        and x.numel() > 0
        and window_size[0] * window_size[1] <= MAX_WINDOW_TOKENS
        and (head_dim or 0) <= MAX_HEAD_DIM
        and _is_proven(x.device, compute_dtype(x), *window_size, head_dim)
    )
