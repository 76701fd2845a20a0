"""What flows through each of a Swin's layers, and how much its output depends on that."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BATCHES_WITH_GRADIENTS = 8  # They cost twice as much, and every token gives a sample.
_TOKENS_PER_BATCH = 392


class Place:
    """A layer's inputs, and the sensitivity of its output: an error e in every token costs e·sensitivity·e."""

    def __init__(self) -> None:
        self.samples: list[Tensor] = []
        self.sensitivity: Any = 0

    def add_inputs(self, tokens: Tensor, generator: torch.Generator, most: int) -> None:
        rows = tokens.detach().flatten(0, -2)
        self.samples.append(rows[torch.randperm(len(rows), generator=generator)[:most]].half())

    def add_gradients(self, gradients: Tensor) -> None:
        self.sensitivity += gradients.T @ gradients

    @property
    def rows(self) -> Tensor:
        return torch.cat(self.samples).float()

    @cached_property
    def mean(self) -> Tensor:
        return self.rows.reshape(-1, len(self.sensitivity)).mean(0)

    @cached_property
    def covariance(self) -> Tensor:
        return self.rows.reshape(-1, len(self.sensitivity)).T.cov()


def survey(swin: Any, batches: Iterable[Tensor]) -> dict[str, Place]:
    """By layer name. A norm is seen after it has normalised, and before its gain."""
    places: dict[str, Place] = defaultdict(Place)
    generator = torch.Generator().manual_seed(0)

    def watch(name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        tokens, gain, width = inputs[0], torch.ones(()), output.shape[-1]
        if isinstance(layer, nn.LayerNorm):
            tokens, gain = F.layer_norm(tokens.detach(), tokens.shape[-1:]), layer.weight
            width //= 4 if "downsample" in name else 1  # Merged tokens count one by one.
        places[name].add_inputs(tokens, generator, _TOKENS_PER_BATCH // (4 if name.endswith("fc2") else 1))
        if output.requires_grad:
            output.register_hook(lambda gradient: places[name].add_gradients((gradient * gain).reshape(-1, width)))

    hooks = [
        layer.register_forward_hook(partial(watch, name))
        for name, layer in swin.named_modules()
        if isinstance(layer, nn.LayerNorm) or name.endswith(("attn.proj", "fc2"))
    ]
    for index, pixels in enumerate(batches):
        with torch.set_grad_enabled(index < _BATCHES_WITH_GRADIENTS):
            logits = swin.head.fc(swin.forward_features(pixels.clone().requires_grad_()))
        if logits.requires_grad:
            # Random directions weigh all classes alike, whichever the photos show.
            logits.backward(torch.randn(logits.shape, generator=generator).to(logits))
    for hook in hooks:
        hook.remove()
    return dict(places)
