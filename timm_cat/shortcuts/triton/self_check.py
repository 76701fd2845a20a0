"""A kernel against the plain layer, outputs and gradients."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...layers import CPSA, IPSA
from ..algebra import Normalise, Window
from .route import Kernels

# Relative L2 error against float64.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_NO_NORM = Normalise(lambda x, weight, bias: x, None, None)


class _KernelAlone(Kernels):
    """All else stays in float64 on the CPU, out of reach of TF32 and whatever else the user has set."""

    def __init__(self, x: Tensor, device: Any, dtype: torch.dtype) -> None:
        super().__init__(x)
        self.kernel_place = device, dtype

    def launch(self, operator: Any, tensors: list[Tensor], window: Window) -> Tensor:
        return super().launch(operator, [tensor.to(*self.kernel_place) for tensor in tensors], window).cpu().double()


def _results(layer: Any, forward: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> dict[str, Tensor]:
    inputs = {"the input": x.detach().requires_grad_(), **dict(layer.named_parameters())}
    out = forward(inputs["the input"])
    gradients = torch.autograd.grad(out, list(inputs.values()), grad)
    return {"the output": out.detach()} | {
        f"the gradient of {name}": g for name, g in zip(inputs, gradients, strict=True)
    }


def kernel_errors(layer: Any, shape: tuple[int, ...], device: Any, dtype: torch.dtype, seed: int) -> dict[str, float]:
    """On random weights and tokens. `layer` lends only its configuration."""
    generator = torch.Generator().manual_seed(seed)

    def draw(size: Any, scale: float = 1.0) -> Tensor:
        return torch.randn(size, generator=generator, device="cpu", dtype=torch.float64) * scale

    layer = copy.deepcopy(layer).to_empty(device="cpu").double()
    for name, parameter in layer.named_parameters():
        parameter.data = draw(parameter.shape, parameter.shape[-1] ** -0.5 if name.endswith("weight") else 0.5)
    x, grad = draw(shape), draw(shape)
    route = _KernelAlone(x, device, dtype)
    actual = _results(layer, (route.ipsa if type(layer) is IPSA else route.cpsa)(layer, _NO_NORM), x, grad)
    return {
        name: float((actual[name] - wanted).norm() / wanted.norm().clamp(min=1))
        for name, wanted in _results(layer, layer, x, grad).items()
    }


def check_kernel(device: torch.device, dtype: torch.dtype, window_size: Window, head_dim: int | None) -> None:
    """On maps with padded edges, and for CPSA more windows than one tile holds."""
    p, q = window_size
    if head_dim:
        layer, shape = IPSA(2 * head_dim, 2, window_size, device="meta"), (2, p + 1, q + 2, 2 * head_dim)
    else:
        layer, shape = CPSA(window_size, device="meta"), (2, 3 * p + 1, 4 * q + 2, 12)  # type: ignore[assignment]
    for name, error in kernel_errors(layer, shape, device, dtype, seed=0).items():
        if not error <= TOLERANCES[dtype]:
            raise RuntimeError(f"{name} is off by {error:.2g}, where {TOLERANCES[dtype]} is allowed")
