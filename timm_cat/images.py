"""Photos on disk as a model's input."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from timm.data import create_transform
from torch import Tensor

from .preprocessing import data_config

# HEIC needs a Pillow plugin. It is listed so that a phone's photos are reported as unreadable, not passed over.
SUFFIXES = frozenset(".jpg .jpeg .jpe .jfif .png .webp .avif .gif .bmp .tif .tiff .ppm .pgm .jp2 .heic .heif".split())
MAX_PIXELS = 256_000_000
_MODES = {1: "L", 3: "RGB"}
_MAX_ASPECT = 16


def images_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In name order, with subfolders and without hidden files. A folder that cannot be listed stands for itself."""
    if folder.resolve() in above:
        return
    try:
        paths = sorted(folder / name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        yield folder
        return
    for path in paths:
        if path.is_dir():
            yield from images_in(path, (*above, folder.resolve()))
        elif path.suffix.lower() in SUFFIXES:
            yield path


def _as_displayed(image: Image.Image, mode: str) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise ValueError("its 32-bit pixels have no set range: save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # `convert` would clip 16 bits to 8, not scale them.
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


class Preprocessor:
    """Reads an image file and prepares it as the model's cfg says."""

    def __init__(self, model: Any) -> None:
        self.config = data_config(model)
        channels, *size = self.config["input_size"]
        if channels not in _MODES:
            raise ValueError(f"The model takes {channels} channels, and photos have 1 or 3")
        self._mode = _MODES[channels]
        self._transform = create_transform(**self.config)
        self._ample_side = round(2 * max(size) / self.config["crop_pct"])
        self._max_aspect = round(_MAX_ASPECT * max(size) / min(size))

    def __call__(self, path: Path) -> Tensor:
        with Image.open(path) as file:
            # A JPEG decodes several times faster at a fraction of its size.
            file.draft(None, (self._ample_side, self._ample_side))
            image = _as_displayed(file, self._mode)
        longest = self._max_aspect * min(image.size)
        if self.config["crop_mode"] == "center" and max(image.size) > longest:
            # Resizing a thin strip whole could take gigabytes, only for its ends to be cropped.
            left, top = (max(side - longest, 0) // 2 for side in image.size)
            image = image.crop((left, top, image.width - left, image.height - top))
        return self._transform(image)
