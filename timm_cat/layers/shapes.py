"""Shape arithmetic and checks that hold under TorchScript, FX, tracing and dynamic-shape export."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .tracing import fx_leaf


def surely(condition: bool) -> bool:
    """Whether a condition on sizes holds for every input that the graph being recorded, if any, may get."""
    if not torch.jit.is_scripting():
        return not torch.jit.is_tracing() and statically_known_true(condition)
    return condition


def ceil_div(length: int, step: int) -> int:
    return (length + step - 1) // step


@fx_leaf
def pad_to_multiple(x: Tensor, multiple: tuple[int, int], channels_last: bool = True) -> Tensor:
    """Zero-pads a map at the bottom and right."""
    height, width = (x.shape[1], x.shape[2]) if channels_last else (x.shape[2], x.shape[3])
    # In this form the padded size is visibly a multiple to torch's symbolic shapes.
    below = ceil_div(height, multiple[0]) * multiple[0] - height
    right = ceil_div(width, multiple[1]) * multiple[1] - width
    if surely(below == 0) and surely(right == 0):
        return x
    return F.pad(x, [0, 0, 0, right, 0, below] if channels_last else [0, right, 0, below])


@fx_leaf
def crop_like(padded: Tensor, x: Tensor) -> Tensor:
    """Undoes `pad_to_multiple` on an NHWC map."""
    return padded.narrow(1, 0, x.shape[1]).narrow(2, 0, x.shape[2])


@fx_leaf
def check_images(x: Tensor, channels: int) -> Tensor:
    if not torch.jit.is_tracing():
        if x.dim() != 4 or x.shape[1] != channels or x.shape[2] == 0 or x.shape[3] == 0:
            raise ValueError(
                f"Expected images of shape (batch, {channels}, height, width), with {channels} channels "
                f"and at least one pixel, got {list(x.shape)}"
            )
        if not x.is_floating_point():
            raise ValueError("Expected normalised floating-point images, got an integer tensor")
    return x


@fx_leaf
def check_tokens(x: Tensor, channels: int | None) -> Tensor:
    if not torch.jit.is_tracing():
        if x.dim() != 4:
            raise ValueError(f"Expected tokens of shape (batch, height, width, channels), got {list(x.shape)}")
        if channels is not None and x.shape[3] != channels:
            raise ValueError(f"Expected tokens of shape (batch, height, width, {channels}), got {list(x.shape)}")
    return x
