"""8-bit linear layers for ONNX graphs, with per-channel weights, and what they cost on each processor."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .convolution import as_convolution

_LEVELS_BELOW_GELU_ZERO = 32  # Of 256: GELU dips only to -0.17.


class Seen(NamedTuple):
    """Of each input channel."""

    low: Tensor
    high: Tensor
    mean: Tensor


class Scheme(NamedTuple):
    """Costs are in 8-bit multiply-adds."""

    bounded_pairs: bool
    as_convolution: bool
    float_cost: float = 4  # Of one in floating point.
    scaling_cost: float = 0  # Of each input and output of a layer that scales token by token.


PORTABLE = Scheme(bounded_pairs=True, as_convolution=False)  # Its costs are a file's bytes.


def openvino_scheme(has_bfloat16: bool) -> Scheme:
    """Without VNNI, OpenVINO's integer matrix product is no faster than float32, and its 1×1 convolution is twice."""
    features = torch.cpu.get_capabilities()
    if features.get("avx2") and not (features.get("avx512_vnni") or features.get("avx_vnni")):
        return Scheme(bounded_pairs=True, as_convolution=True, float_cost=2, scaling_cost=20)
    return Scheme(bounded_pairs=False, as_convolution=False, float_cost=1.7 if has_bfloat16 else 3.2, scaling_cost=80)


def weight_steps(weight: Tensor, bounded_pairs: bool) -> Tensor:
    """The value of one level in each column of (inputs, outputs).

    Without VNNI, x86 adds the products of neighbouring inputs in 16 bits, which hold 255 × 128. Bounding each pair's
    sum costs less precision than 7-bit weights would.
    """
    reach = weight.abs().amax(0)
    if bounded_pairs:
        pairs = nn.functional.pad(weight, (0, 0, 0, len(weight) % 2)).unflatten(0, (-1, 2))
        reach = torch.maximum(reach, pairs.sum(1).abs().amax(0))
    return reach.clamp(min=1e-12) / 127


def _onnx_op(name: str, inputs: list[Tensor], dtype: torch.dtype, **attributes: int) -> Tensor:
    return torch.onnx.ops.symbolic(name, inputs, dict(attributes), dtype=dtype, shape=inputs[0].shape)


class Int8Linear(nn.Module):
    """Exports as QuantizeLinear and DequantizeLinear nodes, which engines fuse into an integer product.

    A fixed scale fuses into the layer before, and clips what exceeds `seen`. One for each token clips nothing.
    """

    def __init__(self, layer: nn.Linear, seen: Seen, after_gelu: bool, scheme: Scheme, fixed: bool = False) -> None:
        super().__init__()
        weight = layer.weight.detach().float()
        # Most of GELU's outputs can be zero. Unless that is a level, they all round the same way and the errors add up.
        centre = torch.zeros_like(seen.low) if after_gelu else (seen.low + seen.high) / 2
        reach = (seen.high - centre).clamp(min=1.0 if after_gelu else 1e-4)
        # SmoothQuant (Xiao et al. 2023): a channel's outliers are shared between activations and weights.
        smoothing = (reach / weight.square().mean(0).sqrt().clamp(min=1e-5)).sqrt()
        if fixed:
            smoothing = smoothing * (reach / smoothing).max()
        smoothed = (weight * smoothing).T
        steps = weight_steps(smoothed, scheme.bounded_pairs)
        levels = (smoothed / steps).round()
        self.after_gelu, self.fixed, self.as_convolution = after_gelu, fixed, scheme.as_convolution
        self.gain = nn.Buffer(1 / smoothing)
        self.shift = nn.Buffer(-centre / smoothing)
        self.levels = nn.Buffer((levels.T[:, :, None, None] if self.as_convolution else levels).char().contiguous())
        self.steps = nn.Buffer(steps)
        # The offset makes up for the weights' rounding at the mean input.
        offset = weight @ seen.mean - (seen.mean - centre) / smoothing @ levels * steps
        self.offset = nn.Buffer(offset + (0 if layer.bias is None else layer.bias.detach()))
        # That convolution would halve the weights' precision to take signed inputs.
        unsigned = after_gelu or self.as_convolution
        self.below = _LEVELS_BELOW_GELU_ZERO if after_gelu else 128
        self.above = 255 - self.below
        self.input_step = nn.Buffer(torch.tensor(1 / self.above))
        zero = self.below if unsigned else 0
        self.input_zero = nn.Buffer(torch.tensor(zero, dtype=torch.uint8 if unsigned else torch.int8))
        self.weight_zero = nn.Buffer(torch.zeros(len(steps), dtype=torch.int8))

    def _product(self, x: Tensor) -> Tensor:
        """Of inputs up to 1."""
        if not torch.compiler.is_exporting():
            levels = self.levels.flatten(1).T if self.as_convolution else self.levels
            return (x * self.above).round().clamp(-self.below, self.above) @ (levels * (self.steps / self.above))
        x = _onnx_op("QuantizeLinear", [x, self.input_step, self.input_zero], self.input_zero.dtype)
        x = _onnx_op("DequantizeLinear", [x, self.input_step, self.input_zero], torch.float32)
        stored: list[Tensor] = [self.levels, self.steps, self.weight_zero]
        weight = _onnx_op("DequantizeLinear", stored, torch.float32, axis=0 if self.as_convolution else 1)
        return as_convolution(x, weight) if self.as_convolution else x @ weight

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gain if self.after_gelu else x * self.gain + self.shift
        if self.fixed:
            return self._product(x) + self.offset
        reach = torch.maximum(x, x * (-self.above / self.below)) if self.after_gelu else x.abs()
        peak = reach.amax(-1, keepdim=True) + 1e-12
        return self._product(x * (1 / peak)) * peak + self.offset


class PolynomialGELU(nn.Module):
    """GELU to within 0.004, less than the 8-bit rounding that follows it, at a third of the cost."""

    def forward(self, x: Tensor) -> Tensor:
        # A minimax fit of the normal distribution function, which reaches exactly 0 and 1 at the clamp.
        t = x.clamp(-3.125, 3.125)
        s = t * t
        return x * ((((s * -1.47247154e-4 + 4.37963103e-3) * s - 5.18699092e-2) * s + 0.386002517) * t + 0.5)
