"""A linear layer for eager CPU work that recomputes its input rather than keep it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .matmul import linear, weight_gradient


class Project(torch.autograd.Function):
    """`F.linear(prepare(*inputs), weight, bias)`, keeping only `inputs` for the backward pass.

    `prepare` must be deterministic, read no module, and get every tensor that needs a gradient through `inputs`.
    """

    @staticmethod
    def forward(ctx: Any, prepare: Callable[..., Tensor], weight: Tensor, bias: Tensor | None, *inputs: Any) -> Tensor:
        ctx.prepare = prepare
        ctx.save_for_backward(weight, *inputs)
        x = prepare(*inputs)
        return linear(x, weight.to(x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *inputs = ctx.saved_tensors
        _, wants_weight, wants_bias, *wants_inputs = ctx.needs_input_grad
        with torch.autocast("cpu", enabled=False):
            with torch.enable_grad():
                # Aliases end the inner backward pass here, yet stay in the graph for second derivatives.
                inputs = [t.view_as(t) if wanted else t for t, wanted in zip(inputs, wants_inputs, strict=True)]
                x = ctx.prepare(*inputs)
            rows, grad_rows = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1]).contiguous()
            grad_weight = weight_gradient(weight, grad_rows, rows) if wants_weight else None
            grad_inputs: list[Tensor | None] = []
            if any(wants_inputs):
                grad_inputs += torch.autograd.grad(
                    x,
                    [t for t, wanted in zip(inputs, wants_inputs, strict=True) if wanted],
                    linear(grad_rows, weight.to(x.dtype).T).view_as(x),
                    create_graph=torch.is_grad_enabled(),
                    allow_unused=True,
                )
        grad_bias = grad_rows.sum(0) if wants_bias else None
        return None, grad_weight, grad_bias, *(grad_inputs.pop(0) if wanted else None for wanted in wants_inputs)
