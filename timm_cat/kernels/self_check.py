"""A kernel against the plain path, outputs and gradients."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..layers import CPSA, IPSA

# Relative L2 error against float64.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def _results(layer: Any, forward: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> dict[str, Tensor]:
    inputs = {"the input": x.detach().requires_grad_(), **dict(layer.named_parameters())}
    out = forward(inputs["the input"])
    gradients = torch.autograd.grad(out, list(inputs.values()), grad.to(out))
    return {"the output": out.detach()} | {
        f"the gradient of {name}": g for name, g in zip(inputs, gradients, strict=True)
    }


def compare_with_plain_path(layer: Any, shape: tuple[int, ...], device: Any, dtype: torch.dtype, seed: int = 0) -> None:
    """Raises unless the kernel agrees on random weights and tokens. `layer` lends only its configuration."""
    generator = torch.Generator().manual_seed(seed)

    def draw(size: Any, scale: float = 1.0) -> Tensor:
        return (torch.randn(size, generator=generator, device="cpu") * scale).to(dtype).double()

    plain = copy.deepcopy(layer).to_empty(device="cpu").double()
    plain.use_kernels = plain.fused_attn = False
    for name, parameter in plain.named_parameters():
        parameter.data = draw(parameter.shape, parameter.shape[-1] ** -0.5 if name.endswith("weight") else 0.5)
    if isinstance(plain, IPSA):
        plain.rel_pos.init_non_persistent_buffers()
    fast = copy.deepcopy(plain).to(device, dtype)
    x, grad = draw(shape), draw(shape)
    actual = _results(fast, fast.forward_kernel, x.to(device, dtype), grad)
    for name, wanted in _results(plain, plain, x, grad).items():
        error = (actual[name].cpu().double() - wanted).norm() / wanted.norm().clamp(min=1)
        if not error <= TOLERANCES[dtype]:
            raise RuntimeError(f"{name} is off by {error:.2g}, where {TOLERANCES[dtype]} is allowed")


def check_kernel(device: torch.device, dtype: torch.dtype, window_size: tuple[int, int], head_dim: int | None) -> None:
    """On maps with padded edges, and for CPSA more windows than one tile holds."""
    p, q = window_size
    if head_dim:
        layer: Any = IPSA(2 * head_dim, 2, window_size, device="meta")
        compare_with_plain_path(layer, (2, p + 1, q + 2, 2 * head_dim), device, dtype)
    else:
        compare_with_plain_path(CPSA(window_size, device="meta"), (2, 3 * p + 1, 4 * q + 2, 12), device, dtype)
