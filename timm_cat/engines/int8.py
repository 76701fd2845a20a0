"""8-bit linear layers for ONNX graphs: per-channel weights, and activations scaled token by token as they come."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers import CPSA
from ..shortcuts import guard, private
from ..shortcuts.algebra import Algebra

Range = tuple[Tensor, Tensor]  # The lowest and highest value of each input channel.
_LEVELS_BELOW_GELU_ZERO = 32  # Of 256: GELU dips only to -0.17.
# In a ViT, flat patches leave the first block as faint tokens, and the next norm magnifies any error in them.
_KEPT_EXACT = ("blocks.0.attn.proj", "blocks.0.mlp.act")


class Scheme(NamedTuple):
    bounded_pairs: bool
    as_convolution: bool


PORTABLE = Scheme(bounded_pairs=True, as_convolution=False)


def openvino_scheme() -> Scheme:
    """Without VNNI, OpenVINO's integer matrix product is no faster than float32, and its 1×1 convolution is twice."""
    features = torch.cpu.get_capabilities()
    lacks_vnni = bool(features.get("avx2")) and not (features.get("avx512_vnni") or features.get("avx_vnni"))
    return Scheme(bounded_pairs=lacks_vnni, as_convolution=lacks_vnni)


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
    """A linear layer as QuantizeLinear and DequantizeLinear nodes, which engines fuse into an integer product.

    It computes only once exported.
    """

    def __init__(self, layer: nn.Linear, seen: Range, after_gelu: bool, scheme: Scheme) -> None:
        super().__init__()
        weight, (low, high) = layer.weight.detach().float(), seen
        # Most of GELU's outputs can be zero. Unless that is a level, they all round the same way and the errors add up.
        centre = torch.zeros_like(low) if after_gelu else (low + high) / 2
        reach = (high - centre).clamp(min=1.0 if after_gelu else 1e-4)
        # SmoothQuant (Xiao et al. 2023): a channel's outliers are shared between activations and weights.
        smoothing = (reach / weight.abs().amax(0).clamp(min=1e-5)).sqrt()
        smoothed = (weight * smoothing).T
        steps = weight_steps(smoothed, scheme.bounded_pairs)
        self.after_gelu = after_gelu
        self.gain = nn.Buffer(1 / smoothing)
        self.shift = nn.Buffer(-centre / smoothing)
        self.as_convolution = scheme.as_convolution
        levels = (smoothed / steps).round().to(torch.int8)
        self.levels = nn.Buffer((levels.T[:, :, None, None] if self.as_convolution else levels).contiguous())
        self.steps = nn.Buffer(steps)
        self.offset = nn.Buffer(weight @ centre + (0 if layer.bias is None else layer.bias.detach()))
        # That convolution would halve the weights' precision to take signed inputs.
        unsigned = after_gelu or self.as_convolution
        below = _LEVELS_BELOW_GELU_ZERO if after_gelu else 128
        self.skew = (255 - below) / below
        self.input_step = nn.Buffer(torch.tensor(1 / (255 - below)))
        zero = below if unsigned else 0
        self.input_zero = nn.Buffer(torch.tensor(zero, dtype=torch.uint8 if unsigned else torch.int8))
        self.weight_zero = nn.Buffer(torch.zeros(len(steps), dtype=torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gain
        if self.after_gelu:
            reach = torch.maximum(x, x * -self.skew)
        else:
            x = x + self.shift
            reach = x.abs()
        peak = reach.amax(-1, keepdim=True) + 1e-12
        x = _onnx_op("QuantizeLinear", [x * (1 / peak), self.input_step, self.input_zero], self.input_zero.dtype)
        x = _onnx_op("DequantizeLinear", [x, self.input_step, self.input_zero], torch.float32)
        stored: list[Tensor] = [self.levels, self.steps, self.weight_zero]
        weight = _onnx_op("DequantizeLinear", stored, torch.float32, axis=0 if self.as_convolution else 1)
        if self.as_convolution:
            maps = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
            product = torch.conv2d(maps, weight).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
        else:
            product = x @ weight
        return product * peak + self.offset


class PolynomialGELU(nn.Module):
    """GELU to within 0.004, less than the 8-bit rounding that follows it, at a third of the cost."""

    def forward(self, x: Tensor) -> Tensor:
        # A minimax fit of the normal distribution function, which reaches exactly 0 and 1 at the clamp.
        t = x.clamp(-3.125, 3.125)
        s = t * t
        return x * ((((s * -1.47247154e-4 + 4.37963103e-3) * s - 5.18699092e-2) * s + 0.386002517) * t + 0.5)


class _FoldedCPSA(nn.Module):
    """A block with int8 layers takes no shortcut, so its CPSA is folded here."""

    def __init__(self, attn: nn.Module) -> None:
        super().__init__()
        self.attn = attn

    def forward(self, x: Tensor) -> Tensor:
        return Algebra(x).across_windows(self.attn)(x)


def _observe(model: nn.Module, layers: dict[str, nn.Linear], batches: Iterable[Any]) -> dict[str, Range]:
    ranges: dict[str, Range] = {}

    def record(name: str, x: Tensor) -> None:
        low, high = x.flatten(0, -2).aminmax(dim=0)
        old_low, old_high = ranges.get(name, (low, high))
        ranges[name] = torch.minimum(low, old_low), torch.maximum(high, old_high)

    hooks = [
        layer.register_forward_pre_hook(lambda _, inputs, name=name: record(name, inputs[0]))  # type: ignore[misc]
        for name, layer in layers.items()
    ]
    with torch.no_grad():
        for batch in batches:
            model(batch)
    for hook in hooks:
        hook.remove()
    return ranges


def quantize_(model: nn.Module, scheme: Scheme, calibration: Iterable[Tensor]) -> None:
    """Swaps the blocks' linear layers, but for CPSA's, which are too small to gain."""
    layers = {}
    for name, layer in model.named_modules():
        parent, _, role = name.rpartition(".")
        if role in ("qkv", "proj", "fc1", "fc2", "reduction") and type(layer) is nn.Linear:
            if not isinstance(model.get_submodule(parent), CPSA) and not name.endswith(_KEPT_EXACT):
                layers[name] = layer
    for name, seen in _observe(model, layers, calibration).items():
        activation = name.removesuffix("fc2") + "act"
        after_gelu = name.endswith("fc2") and type(model.get_submodule(activation)) is nn.GELU
        if after_gelu and not activation.endswith(_KEPT_EXACT):
            model.set_submodule(activation, PolynomialGELU())
        model.set_submodule(name, Int8Linear(layers[name], seen, after_gelu, scheme))
    for name, layer in list(model.named_modules()):
        if private.AVAILABLE and guard.is_known(layer, (CPSA,), model):
            model.set_submodule(name, _FoldedCPSA(layer).eval())
