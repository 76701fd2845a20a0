"""The kernels as custom operators, which autograd, `torch.compile` and `torch.export` understand."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _define(name: str, output_like: Callable[[Tensor], Tensor]) -> Any:
    """`timm_cat::<name>(tensors, p, q)` and its backward. The tokens come first, and p×q is the window."""

    def launch(direction: str, tensors: list[Tensor], p: int, q: int) -> Any:
        module = importlib.import_module(f"{__package__}.{name}")
        with torch.cuda.device_of(tensors[0]):  # Triton launches on the current device.
            return getattr(module, direction)(*(tensor.contiguous() for tensor in tensors), p=p, q=q)

    @torch.library.custom_op(f"timm_cat::{name}", mutates_args=())
    def forward(tensors: list[Tensor], p: int, q: int) -> Tensor:
        return launch("forward", tensors, p, q)

    @torch.library.custom_op(f"timm_cat::{name}_backward", mutates_args=())
    def backward(grad: Tensor, tensors: list[Tensor], p: int, q: int) -> list[Tensor]:
        return launch("backward", [grad, *tensors], p, q)

    def save(ctx: Any, inputs: tuple[list[Tensor], int, int], output: Tensor) -> None:
        tensors, *ctx.window_size = inputs
        ctx.save_for_backward(*tensors)

    def differentiate(ctx: Any, grad: Tensor) -> tuple[list[Tensor], None, None]:
        return backward(grad, list(ctx.saved_tensors), *ctx.window_size), None, None

    forward.register_fake(lambda tensors, p, q: output_like(tensors[0]))
    backward.register_fake(lambda grad, tensors, p, q: [tensor.new_empty(tensor.shape) for tensor in tensors])
    forward.register_autograd(differentiate, setup_context=save)
    return forward


# From (batch, height, width, 3 × dim), the qkv bias that stands for a padded token, and a (heads, tokens, tokens) bias.
ipsa = _define("ipsa", lambda qkv: qkv.new_empty(*qkv.shape[:3], qkv.shape[3] // 3))
# From (batch, height, width, channels), and the four tensors that `fold` gives.
cpsa = _define("cpsa", lambda x: x.new_empty(x.shape))
