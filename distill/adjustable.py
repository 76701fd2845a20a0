"""Linear layers whose changes are measured against their own inputs and outputs, so that one rate suits them all."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timm_cat.weights.checkpoint import Tensors

from .pack import is_large_matrix

_DIRECTIONS = 48
_DOWN_RATE = 10  # The factor that picks the inputs must turn far, where the other need only grow a little.
_CODE_RATE = 8  # The position code starts with no effect, and needs a large one.


def _at_unit_variance(rows: Tensor, inputs: Tensor) -> Tensor:
    return rows / (inputs @ rows.T).std(0)[:, None]


class Adjustable(nn.Module):
    """A frozen layer plus a change. The inputs' strongest directions are damped, or they would limit the rate."""

    def __init__(self, layer: nn.Linear, inputs: Tensor, output_spread: Tensor) -> None:
        super().__init__()
        mean, spread = inputs.mean(0), inputs.std(0)
        spread = (spread.square() + 0.3 * spread.square().mean()).sqrt()
        _, sizes, directions = torch.svd_lowrank((inputs - mean) / spread, _DIRECTIONS)
        self.mean, self.directions = nn.Buffer(mean), nn.Buffer(directions.contiguous())
        self.input_unit = nn.Buffer(1 / spread / layer.in_features**0.5)
        self.damping = nn.Buffer(1 - sizes[-1] / sizes)
        self.output_unit = nn.Buffer(output_spread)
        self.has_bias = layer.bias is not None
        self.start = nn.Buffer(layer.weight.detach().clone())
        self.start_bias = nn.Buffer(layer.bias.detach().clone() if self.has_bias else torch.zeros_like(output_spread))
        self.shift = nn.Parameter(torch.zeros_like(output_spread), requires_grad=self.has_bias)

    def on_inputs(self, rows: Tensor) -> Tensor:
        return (rows - (rows @ self.directions * self.damping) @ self.directions.T) * self.input_unit

    def bias(self, effect_on_mean: Tensor) -> Tensor | None:
        return self.start_bias + self.shift * self.output_unit - effect_on_mean if self.has_bias else None

    def weights(self) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError


class Whole(Adjustable):
    def __init__(self, layer: nn.Linear, inputs: Tensor, output_spread: Tensor) -> None:
        super().__init__(layer, inputs, output_spread)
        self.change = nn.Parameter(torch.zeros_like(layer.weight))

    def weights(self) -> tuple[Tensor, Tensor | None]:
        with torch.autocast(self.start.device.type, enabled=False):
            change = self.on_inputs(self.change) * self.output_unit[:, None]
            return self.start + change, self.bias(change @ self.mean)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, *self.weights())


class LowRank(Adjustable):
    def __init__(self, layer: nn.Linear, inputs: Tensor, output_spread: Tensor, rank: int, code: Tensor | None) -> None:
        super().__init__(layer, inputs, output_spread)
        self.is_spare = not layer.weight.any()
        # It begins by reading the inputs' principal components, and the position code where that arrives.
        down = torch.pca_lowrank(inputs * self.input_unit, rank)[2].T * self.input_unit
        down = _at_unit_variance(down, inputs)
        if code is not None:
            down = torch.cat([down, _CODE_RATE * _at_unit_variance(code.to(down), inputs)])
        self.start_down = nn.Buffer(down)
        self.up = nn.Parameter(down.new_zeros(len(down), layer.out_features))
        self.down = nn.Parameter(torch.zeros_like(down))

    def _parts(self) -> tuple[Tensor, Tensor, Tensor | None]:
        with torch.autocast(self.start.device.type, enabled=False):
            up = self.up * self.output_unit / len(self.up) ** 0.5
            down = self.start_down + _DOWN_RATE * self.on_inputs(self.down)
            return up, down, self.bias(down @ self.mean @ up)

    def weights(self) -> tuple[Tensor, Tensor | None]:
        up, down, bias = self._parts()
        return self.start + up.T @ down, bias

    def forward(self, x: Tensor) -> Tensor:
        up, down, bias = self._parts()
        rows = x.flatten(0, -2)
        change = F.linear(F.linear(rows, down), up.T, bias)
        return (change if self.is_spare else torch.addmm(change, rows, self.start.T)).unflatten(0, x.shape[:-1])


@torch.no_grad()
def make_adjustable(student: Any, pixels: Tensor, trained: tuple[str, ...], rank: int | None, codes: Tensors) -> None:
    """Swaps the large matrices of the modules named in `trained`. `codes` are the start's code readers."""
    layers = {
        name: layer
        for name, layer in student.named_modules()
        if name.startswith(trained) and is_large_matrix(f"{name}.weight")
    }
    seen: dict[nn.Module, Tensor] = {}

    def keep(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        rows = inputs[0].flatten(0, -2)
        seen[layer] = rows[:: len(rows) // 3000 | 1].clone()

    hooks = [layer.register_forward_pre_hook(keep) for layer in layers.values()]
    student.head.fc(student.forward_features(pixels).permute(0, 2, 3, 1))
    for hook in hooks:
        hook.remove()
    spreads = {name: layer(seen[layer]).std(0) for name, layer in layers.items()}
    for name, layer in layers.items():
        spread = spreads[name]
        if name.endswith("fc2"):  # A spare MLP writes little as yet: its neighbours show what is usual.
            cab = name.rsplit(".", 3)[0]
            spread = torch.stack([spreads[f"{cab}.{block}.mlp.fc2"] for block in ("ipsa1", "cpsa", "ipsa2")]).mean(0)
        common = layer, seen[layer], spread
        student.set_submodule(name, LowRank(*common, rank, codes.get(name)) if rank else Whole(*common))


@torch.no_grad()
def plain_weights(student: Any) -> Tensors:
    """The state dict that the student would have with linear layers."""
    layers = {f"{name}.": layer for name, layer in student.named_modules() if isinstance(layer, Adjustable)}
    state = {name: tensor for name, tensor in student.state_dict().items() if not name.startswith(tuple(layers))}
    for prefix, layer in layers.items():
        weight, bias = layer.weights()
        state |= {f"{prefix}weight": weight} | ({} if bias is None else {f"{prefix}bias": bias})
    return {name: tensor.cpu() for name, tensor in state.items()}
