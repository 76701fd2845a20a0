"""Photos on disk as a model's input."""

import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from timm.data import create_transform
from torch import Tensor
from tqdm import tqdm

from ..weights.preprocessing import data_config, whole_model

# HEIC needs a Pillow plugin. It is listed so that a phone's photos are reported as unreadable, not passed over.
SUFFIXES = tuple(".jpg .jpeg .jpe .jfif .png .webp .avif .gif .bmp .tif .tiff .ppm .pgm .jp2 .heic .heif".split())
MAX_PIXELS = 256_000_000
_MODES = {1: "L", 3: "RGB"}
_MAX_ASPECT = 16
_TURNS = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90".split()
_UPRIGHT = {orientation: Image.Transpose[turn] for orientation, turn in enumerate(_TURNS, start=2)}


def images_in(folder: str | os.PathLike[str], above: tuple[str, ...] = ()) -> Iterator[str]:
    """In name order, with subfolders and without hidden files. A folder that cannot be listed stands for itself."""
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        yield os.fspath(folder)
        return
    for name in names:
        path = str(Path(folder, name))
        if os.path.isdir(path):
            yield from images_in(path, (*above, real))
        elif name.lower().endswith(SUFFIXES):
            yield path


def allow_large_photos() -> None:
    """For the whole process, so only the command line does it."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses at twice this, and warns above it.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def _upright_and_opaque(image: Image.Image) -> Image.Image:
    image.load()
    # Pillow's own function writes the other tags back, and fails on an odd one. Unreadable tags turn nothing.
    with suppress(Exception):
        image_format, image = image.format, image.transpose(_UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
        image.format = image_format
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise ValueError("its 32-bit pixels have no set range: save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # `convert` would clip 16 bits to 8, not scale them.
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def reason(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "not an image in a format that Pillow reads"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class Preprocessor:
    """Reads an image file and prepares it as the model's training did."""

    def __init__(self, model: Any) -> None:
        self.config = data_config(model)
        channels, *size = self.config["input_size"]
        stated = whole_model(model).input_img_mode
        self._as_timm = stated not in (None, "auto")
        self._mode: Any = stated if self._as_timm else _MODES.get(channels)
        if not self._mode or Image.getmodebands(self._mode) != channels:
            raise ValueError(
                f"The model takes {channels} channels, and photos read as {self._mode or 'RGB'} do not have them"
            )
        self._transform = create_transform(**self.config)
        self._ample_side = round(2 * max(size) / self.config["crop_pct"])
        self._max_aspect = round(_MAX_ASPECT * max(size) / min(size))

    def read(self, path: str | os.PathLike[str]) -> Image.Image:
        with Image.open(path) as file:
            if not self._as_timm:
                # A JPEG decodes several times faster at a fraction of its size.
                file.draft(None, (self._ample_side, self._ample_side))
            return (file if self._as_timm else _upright_and_opaque(file)).convert(self._mode)

    def __call__(self, path: str | os.PathLike[str]) -> Tensor:
        image = self.read(path)
        longest = self._max_aspect * min(image.size)
        if self.config["crop_mode"] == "center" and max(image.size) > longest:
            # Resizing a thin strip whole could take gigabytes, only for its ends to be cropped.
            left, top = (max(side - longest, 0) // 2 for side in image.size)
            image = image.crop((left, top, image.width - left, image.height - top))
        return self._transform(image)


class Photo(NamedTuple):
    path: str
    pixels: Tensor | None = None
    error: str | None = None


def _read(preprocess: Preprocessor, path: str) -> Photo:
    try:
        return Photo(path, preprocess(path))
    except Exception as error:  # Damaged bytes can make a decoder raise anything.
        return Photo(path, error=reason(error))


def batches(model: Any, paths: Sequence[str], batch_size: int) -> Iterator[tuple[list[Photo], Tensor | None]]:
    """The photos, and the readable ones as the model's input. Decodes each batch while the one before is in use."""
    preprocess, like = Preprocessor(model), next(model.parameters())
    progress = tqdm(total=len(paths), unit="image", leave=False, disable=len(paths) <= batch_size or None)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool, progress:
        current: list[Future[Photo]] = []
        for start in range(0, len(paths) + batch_size, batch_size):
            upcoming = [pool.submit(_read, preprocess, path) for path in paths[start : start + batch_size]]
            if photos := [future.result() for future in current]:
                pixels = [photo.pixels for photo in photos if photo.pixels is not None]
                yield photos, torch.stack(pixels).to(like) if pixels else None
                progress.update(len(photos))
            current = upcoming
