"""Where a model looked, drawn over the photo."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from .attention_maps import Recording, recording
from .layers import CPSA, IPSA
from .layers.patches import patch_grid
from .preprocessing import data_config

MAX_IMAGES = 64
_PANEL = 288
_CAPTION = 24
_GAP = 4


def _received(record: Recording, relevance: Tensor, patches: tuple[int, int]) -> Tensor:
    """How much of one image's relevance goes to each token, as a map."""
    layer = record.layer
    received = record.by_image(relevance)[0].sum(dim=(-3, -2))
    if isinstance(layer, IPSA):
        tokens = layer.ungroup(received[None, :, :, None, :, None])[0, :, :, 0]
    elif isinstance(layer, CPSA):
        tokens = layer.ungroup(
            received.view(1, *record.window_grid(), 1, 1).expand(-1, -1, -1, -1, layer.proj.in_features)
        )
        tokens = tokens[0, :, :, 0]
    else:
        return received[-patches[0] * patches[1] :].view(patches)
    return tokens[: record.tokens[1], : record.tokens[2]]


@torch.enable_grad()
def heat_maps(model: Any, pixels: Tensor) -> dict[str, Tensor]:
    """For each kind of attention, the weight that each place receives where more would raise the top class's score.

    That is the positive part of attention times its gradient (Chefer et al. 2021), summed over queries and layers.
    """
    with recording(model) as recordings:
        score = model(pixels[None].to(next(model.parameters())).requires_grad_()).max()
    gradients = torch.autograd.grad(score, [record.weights for record in recordings.values()])
    patches = patch_grid(pixels.shape[1:], model.patch_embed.patch_size)
    heat: dict[str, Tensor] = defaultdict(lambda: torch.zeros(pixels.shape[1:]))
    for record, gradient in zip(recordings.values(), gradients, strict=True):
        received = _received(record, (gradient * record.weights.detach()).clamp(min=0), patches).float().cpu()
        smooth = F.interpolate(received[None, None], pixels.shape[1:], mode="bilinear")[0, 0]
        heat[type(record.layer).__name__] += smooth
    return dict(heat)


def _overlay(photo: Image.Image, heat: Tensor) -> Image.Image:
    low, high = heat.min(), heat.flatten().kthvalue(max(1, round(0.99 * heat.numel()))).values
    level = to_pil_image(((heat - low) / (high - low + 1e-20)).clamp(0, 1)).resize(photo.size)
    return Image.blend(
        photo.convert("L").convert("RGB"), ImageOps.colorize(level, "#000030", "#ffff60", "#d03030"), 0.6
    )


def _panels(model: Any, pixels: Tensor, label: str) -> list[tuple[str, Image.Image]]:
    config = data_config(model)
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    photo = ImageOps.contain(to_pil_image((pixels * std + mean).clamp(0, 1)).convert("RGB"), (_PANEL, _PANEL))
    overlays = [
        (kind if heat.any() else f"{kind}: no effect", _overlay(photo, heat))
        for kind, heat in heat_maps(model, pixels).items()
    ]
    return [(label, photo), *overlays]


def draw_attention(model: Any, images: Sequence[tuple[Tensor, str]]) -> Image.Image:
    """A row for each (pixels, caption): the model's input, then one overlay for each kind of attention."""
    rows = [_panels(model, pixels, label) for pixels, label in images]
    width, height = rows[0][0][1].width + _GAP, rows[0][0][1].height + _CAPTION
    sheet = Image.new("RGB", (len(rows[0]) * width - _GAP, len(rows) * height), "white")
    for y, row in enumerate(rows):
        for x, (caption, picture) in enumerate(row):
            panel = ImageOps.expand(picture, (0, _CAPTION, 0, 0), "white")
            ImageDraw.Draw(panel).text((2, 3), caption, fill="black", font_size=15)
            sheet.paste(panel, (x * width, y * height))
    return sheet
