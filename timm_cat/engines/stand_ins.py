"""Synthetic photos, from which int8 learns each layer's usual inputs when the user gives no calibration."""

import torch
import torch.nn.functional as F
from torch import Tensor

_IMAGES = 4
_DISCS = 300


def _dead_leaves(channels: int, height: int, width: int, seed: int) -> Tensor:
    """Discs of all sizes that hide each other. Unlike noise, they have a photo's edges, flat areas and spectrum."""
    generator, side = torch.Generator().manual_seed(seed), max(height, width)
    rows, columns = torch.arange(height)[:, None] / side, torch.arange(width) / side
    radii = (0.02 * torch.rand(_DISCS, generator=generator) ** -0.6).sort(descending=True).values
    centres = torch.rand(_DISCS, 2, generator=generator) * torch.tensor([height, width]) / side
    colours = 0.8 * torch.randn(_DISCS, 1, generator=generator) + 0.4 * torch.randn(
        _DISCS, channels, generator=generator
    )
    top = torch.zeros(height, width, dtype=torch.long)
    for index, (radius, (row, column)) in enumerate(zip(radii, centres, strict=True)):
        top.masked_fill_((rows - row) ** 2 + (columns - column) ** 2 < radius**2, index)
    grain = 0.3 * torch.rand((), generator=generator) * torch.randn(height, width, generator=generator)
    image = (colours[top].permute(2, 0, 1) + grain)[None]
    return F.avg_pool2d(image, 3, stride=1, padding=1, count_include_pad=False)


def stand_ins(channels: int, height: int, width: int) -> list[Tensor]:
    return [_dead_leaves(channels, height, width, seed) for seed in range(_IMAGES)]


def oddities(channels: int, height: int, width: int) -> list[Tensor]:
    """Noise, and blank images from dark to light, which take a model's layers to other values than photos do."""
    noise = torch.randn(1, channels, height, width, generator=torch.Generator().manual_seed(1))
    return [noise, *(torch.full_like(noise, level) for level in (-1.5, 0, 1.5))]
