"""The attention weights inside a model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from timm.layers import Attention
from torch import Tensor, nn

from ..engines.modes import evaluating
from ..layers import CPSA, IPSA
from ..layers.shapes import ceil_div


class Recording:
    """One attention layer's weights, as it used them, and the shape of its tokens."""

    weights: Tensor
    tokens: torch.Size

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def note_tokens(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.tokens = inputs[0].shape

    def note_weights(self, module: nn.Module, inputs: tuple[Tensor, ...], weights: Tensor) -> None:
        self.weights = weights

    def window_grid(self) -> tuple[int, int]:
        return ceil_div(self.tokens[1], self.layer.window_size[0]), ceil_div(self.tokens[2], self.layer.window_size[1])

    def by_image(self, weights: Tensor) -> Tensor:
        return weights.unflatten(0, (self.tokens[0], *self.window_grid())) if isinstance(self.layer, IPSA) else weights


@contextmanager
def recording(model: nn.Module, layers: str = "*") -> Iterator[dict[str, Recording]]:
    """Within the block the model is in eval mode, and the chosen layers compute their weights in the open."""
    recordings = {
        name: Recording(module)
        for name, module in model.named_modules()
        if isinstance(module, IPSA | CPSA | Attention) and fnmatchcase(name, layers)
    }
    if not recordings:
        raise ValueError(f"The model has no IPSA, CPSA or ViT attention layer whose name matches {layers!r}")
    with evaluating(model), ExitStack() as undo:
        for record in recordings.values():
            undo.callback(partial(setattr, record.layer, "fused_attn", record.layer.fused_attn))
            record.layer.fused_attn = False
            undo.enter_context(record.layer.register_forward_pre_hook(record.note_tokens))
            undo.enter_context(record.layer.attn_drop.register_forward_hook(record.note_weights))
        yield recordings


@torch.no_grad()
def attention_maps(model: nn.Module, images: Tensor, layers: str = "*") -> dict[str, Tensor]:
    """The softmax weights of each attention layer, by module name. The last two axes are queries and keys.

    IPSA: (batch, window rows, window columns, heads, tokens in a window, tokens in a window).
    CPSA: (batch, channels, windows, windows). ViT: (batch, heads, tokens, tokens), with the class token first.

    Args:
        model: A CAT or classic ViT, or any network that holds these layers.
        images: The model's input.
        layers: A shell-style pattern of the module names to return.
    """
    with recording(model, layers) as recordings:
        model(images)
    return {name: record.by_image(record.weights) for name, record in recordings.items()}
