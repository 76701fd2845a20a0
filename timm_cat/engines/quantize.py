"""Gives each linear layer the cheapest precision and scaling that the measured error of the model's outputs allows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import CPSA
from ..models import CAT, ClassicViT
from ..shortcuts.class_token import reads_only_class_token
from ..weights.preprocessing import whole_model
from .agreement import FLAT_OUTPUT_RMS, as_list
from .int8 import Int8Linear, PolynomialGELU, Scheme, Seen
from .stand_ins import oddities, stand_ins

ERROR_BUDGET = 0.025  # Relative L2, of all layers together, as `_measure` estimates it.
FEWEST_FOR_FIXED_SCALES = 16
_MEASURED_IMAGES = 8
_MEASURED_SIDE = 448  # The backward pass keeps every activation.
_ODDITY_WEIGHT = 0.01  # Of a squared error: the four together may be five times as far off as a photo.
_ROLES = ("q", "k", "v", "qkv", "proj", "fc1", "fc2", "reduction")


@dataclass
class _Option:
    layer: Int8Linear | None  # None leaves it in floating point.
    cost: float = 0.0
    error: float = 0.0  # Squared.


def _candidates(model: nn.Module) -> dict[str, nn.Linear]:
    """CPSA's layers are too small to gain, and a ViT's last block may compute just one token."""
    vits: list[Any] = [module for module in model.modules() if type(module) is ClassicViT]
    left = [vit.blocks[-1] for vit in vits if reads_only_class_token(vit)]
    left += [module for module in model.modules() if isinstance(module, CPSA)]
    left_layers = {layer for module in left for layer in module.modules()}
    return {
        name: layer
        for name, layer in model.named_modules()
        if name.rpartition(".")[2] in _ROLES and type(layer) is nn.Linear and layer not in left_layers
    }


def _gelu_before(model: nn.Module, name: str) -> str | None:
    activation = name.removesuffix("fc2") + "act"
    return activation if name.endswith("fc2") and type(model.get_submodule(activation)) is nn.GELU else None


def _watching(layers: dict[str, Any], record: Callable[[str, Tensor, Tensor], None]) -> ExitStack:
    hooks = ExitStack()
    for name, layer in layers.items():
        hooks.enter_context(layer.register_forward_hook(lambda _, x, y, name=name: record(name, x[0], y)))
    return hooks


def _observe(model: nn.Module, layers: dict[str, nn.Linear], images: list[Tensor]) -> Iterator[dict[str, Seen]]:
    """The layers' inputs so far, after each image."""
    seen: dict[str, Seen] = {}

    def record(name: str, x: Tensor, _: Tensor) -> None:
        rows = x.flatten(0, -2)
        new = Seen(rows.amin(0), rows.amax(0), rows.mean(0))
        old = seen.get(name, new)
        seen[name] = Seen(old.low.minimum(new.low), old.high.maximum(new.high), old.mean.lerp(new.mean, 1 / count))

    for count, image in enumerate(images, start=1):  # noqa: B007
        with _watching(layers, record):
            model(image)
        yield dict(seen)


def _measure(model: nn.Module, options: dict[str, list[_Option]], image: Tensor, weight: float, scheme: Scheme) -> None:
    """Adds to each option's error and cost.

    One backward pass, from a random direction among the outputs, tells how far any layer's rounding moves them.
    """
    if isinstance(whole_model(model), CAT | ClassicViT):
        image = image[..., :_MEASURED_SIDE, :_MEASURED_SIDE]
    gelus = {name: _gelu_before(model, name) for name in options}
    watched = {name: model.get_submodule(name) for name in [*options, *filter(None, gelus.values())]}
    calls: dict[str, tuple[Tensor, Tensor]] = {}
    with torch.enable_grad():
        with _watching(watched, lambda name, x, y: calls.update({name: (x, y)})):
            outputs = as_list(model(image.clone().requires_grad_()))
        sizes = [float(y.detach().norm().clamp(min=FLAT_OUTPUT_RMS * y.numel() ** 0.5)) for y in outputs]
        along = torch.stack([(y * torch.randn_like(y)).sum() / size for y, size in zip(outputs, sizes, strict=True)])
        gradients = torch.autograd.grad(along.sum(), [calls[name][1] for name in options], materialize_grads=True)
    for (name, gelu), gradient in zip(gelus.items(), gradients, strict=True):
        x, y = calls[name]
        products = x.numel() * y.shape[-1]
        for option in options[name]:
            if option.layer is None:
                option.cost += products * scheme.float_cost
                continue
            scales = not option.layer.fixed
            option.cost += products + scales * scheme.scaling_cost * (x.numel() + y.numel())
            inputs = PolynomialGELU()(calls[gelu][0]) if gelu and scales else x
            effects = ((option.layer(inputs) - y) * gradient).sum(-1)
            # The first term takes the tokens' errors as independent, and is steady. The second sees them add up.
            option.error += weight / len(outputs) * float(effects.square().sum() + effects.sum().square()) / 2


def _choose(options: dict[str, list[_Option]]) -> dict[str, _Option]:
    """From the cheapest, it buys the most accuracy for the cost until the error is within the budget."""
    chosen = {name: min(each, key=lambda option: option.cost) for name, each in options.items()}

    def value(step: tuple[str, _Option]) -> float:
        now, then = chosen[step[0]], step[1]
        return (now.error - then.error) / max(then.cost - now.cost, 1)

    while sum(option.error for option in chosen.values()) > ERROR_BUDGET**2:
        steps = [(name, each) for name in options for each in options[name] if each.error < chosen[name].error]
        name, option = max(steps, key=value)
        chosen[name] = option
    return chosen


@torch.no_grad()
def quantize_(model: nn.Module, scheme: Scheme, size: tuple[int, ...], calibration: list[Tensor]) -> None:
    """`size` is (channels, height, width). Fixed scales need real images: from synthetic ones, they clip photos."""
    layers, odd = _candidates(model), oddities(*size)
    if len(calibration) >= FEWEST_FOR_FIXED_SCALES:
        # The error is measured on images that did not set the scales, so that it includes the clipping.
        scalings, measured = [False, True], calibration[-_MEASURED_IMAGES:]
        observed, fitted = [*odd, *calibration], len(odd) + len(calibration) - len(measured)
    else:
        observed = calibration or stand_ins(*size)
        scalings, measured, fitted = [False], observed[:_MEASURED_IMAGES], len(observed)
    for count, seen in enumerate(_observe(model, layers, observed), start=1):
        if count == fitted:
            on_trial = seen

    def rounded(name: str, seen: dict[str, Seen], fixed: bool) -> Int8Linear:
        return Int8Linear(layers[name], seen[name], bool(_gelu_before(model, name)), scheme, fixed)

    options = {name: [_Option(None), *(_Option(rounded(name, on_trial, f)) for f in scalings)] for name in seen}
    if not options:
        return
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for images, weight in ((measured, 1 / len(measured)), (odd, _ODDITY_WEIGHT)):
            for image in images:
                _measure(model, options, image, weight, scheme)
    for name, option in _choose(options).items():
        if option.layer is not None:
            gelu = _gelu_before(model, name)
            model.set_submodule(name, rounded(name, seen, option.layer.fixed))
            if gelu and not option.layer.fixed:  # Before a fixed scale, the engine fuses the exact one.
                model.set_submodule(gelu, PolynomialGELU())
    model.eval()
