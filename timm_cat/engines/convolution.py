"""Linear layers as 1×1 convolutions, for the types in which OpenVINO runs those faster."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .frozen import FrozenBlock


def as_convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """`weight` is (outputs, inputs, 1, 1). GELU fuses into the convolution only with no reshape between them."""
    maps = torch.conv2d(x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2), weight, bias)
    return (F.gelu(maps) if gelu else maps).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class _Convolution(nn.Module):
    def __init__(self, layer: nn.Linear, gelu: bool) -> None:
        super().__init__()
        self.weight, self.bias, self.gelu = nn.Buffer(layer.weight.detach()[:, :, None, None]), layer.bias, gelu

    def forward(self, x: Tensor) -> Tensor:
        return as_convolution(x, self.weight, self.bias, self.gelu)


def convolve_(model: nn.Module) -> None:
    """Swaps the frozen blocks' floating-point layers, for bfloat16."""
    blocks: list[Any] = [module for module in model.modules() if isinstance(module, FrozenBlock)]
    for block in blocks:
        for name, layer in list(block.named_modules()):
            if type(layer) is nn.Linear:
                gelu = layer is block.mlp.fc1 and type(block.mlp.act) is nn.GELU
                block.set_submodule(name, _Convolution(layer, gelu))
                if gelu:
                    block.mlp.act = nn.Identity()
    model.eval()
