"""The evidence for a class, drawn over the photo."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ..weights.preprocessing import data_config
from .evidence import class_evidence, over_pixels

MAX_IMAGES = 64
CLASSES_SHOWN = 2
_PANEL = 288
_CAPTION = 24
_GAP = 4


def _overlay(photo: Image.Image, heat: Tensor) -> Image.Image:
    level = to_pil_image(heat.clamp(min=0) / heat.max().clamp(min=1e-20)).resize(photo.size)
    return Image.blend(
        photo.convert("L").convert("RGB"), ImageOps.colorize(level, "#000030", "#ffff60", "#d03030"), 0.6
    )


def _panels(model: Any, pixels: Tensor, captions: dict[int, str]) -> list[tuple[str, Image.Image]]:
    config = data_config(model)
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    photo = ImageOps.contain(to_pil_image((pixels * std + mean).clamp(0, 1)).convert("RGB"), (_PANEL, _PANEL))
    heat = {index: over_pixels(model, class_evidence(model, pixels, index), pixels.shape[1:]) for index in captions}
    return [("The model's input", photo), *((captions[index], _overlay(photo, heat[index])) for index in captions)]


def draw_evidence(model: Any, images: Sequence[tuple[Tensor, dict[int, str]]]) -> Image.Image:
    """A row for each input: itself, then an overlay for each class that has a caption."""
    rows = [_panels(model, pixels, captions) for pixels, captions in images]
    width, height = rows[0][0][1].width + _GAP, rows[0][0][1].height + _CAPTION
    sheet = Image.new("RGB", (len(rows[0]) * width - _GAP, len(rows) * height), "white")
    for y, row in enumerate(rows):
        for x, (caption, picture) in enumerate(row):
            panel = ImageOps.expand(picture, (0, _CAPTION, 0, 0), "white")
            ImageDraw.Draw(panel).text((2, 3), caption, fill="black", font_size=15)
            sheet.paste(panel, (x * width, y * height))
    return sheet
