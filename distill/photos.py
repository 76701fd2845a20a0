"""Unlabelled photos as numbered batches of crops. The same number always gives the same pixels."""

import hashlib
import os
import random
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torchvision import transforms

from timm_cat.tasks.images import images_in, reason

SMALL, LARGE = 224, 448
LARGE_EVERY = 8  # At 224 the last stage has one window, and its CPSA nothing to attend to.
_AS_INPUT = [transforms.ToTensor(), transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)]
_BICUBIC = transforms.InterpolationMode.BICUBIC


class Batch(NamedTuple):
    pixels: Tensor
    key: str  # Of the pixels.


def _read(path: str) -> Image.Image:
    try:
        with Image.open(path) as file:
            return file.convert("RGB")
    except Exception as error:  # Damaged bytes can make a decoder raise anything.
        raise ValueError(f"{path}: {reason(error)}. Move it out of the folder, and repeat the command") from error


def _batch(paths: list[str], steps: list[object]) -> Batch:
    transform = transforms.Compose([*steps, *_AS_INPUT])
    pixels = torch.stack([transform(_read(path)) for path in paths])
    return Batch(pixels, hashlib.sha256(pixels.numpy().data).hexdigest()[:24])


class Crops(torch.utils.data.Dataset[Batch]):
    """Every photo once, then again in another order. A large batch has as many pixels as a small one."""

    def __init__(self, paths: list[str], batch_size: int, seed: int) -> None:
        self.paths, self.batch_size, self.seed = paths, batch_size, seed
        self._orders: dict[int, list[str]] = {}

    def _photo(self, position: int) -> str:
        epoch, index = divmod(position, len(self.paths))
        if epoch not in self._orders:
            self._orders = {epoch: random.Random(f"{self.seed} {epoch}").sample(self.paths, len(self.paths))}
        return self._orders[epoch][index]

    def __getitem__(self, number: int) -> Batch:
        large_before, place = divmod(number, LARGE_EVERY)
        large_size = max(self.batch_size // 4, 1)
        start = (number - large_before) * self.batch_size + large_before * large_size
        side, size = (LARGE, large_size) if place == LARGE_EVERY - 1 else (SMALL, self.batch_size)
        crop = transforms.RandomResizedCrop(side, scale=(0.6, 1), interpolation=_BICUBIC)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(random.Random(f"{self.seed} crops {number}").getrandbits(62))
            return _batch([self._photo(start + i) for i in range(size)], [crop, transforms.RandomHorizontalFlip()])


def centre_crops(paths: list[str], side: int) -> list[Batch]:
    steps = [transforms.Resize(int(side / 0.9), _BICUBIC), transforms.CenterCrop(side)]
    size = 8 if side == SMALL else 2
    return [_batch(paths[start : start + size], steps) for start in range(0, len(paths), size)]


def split(folder: Path, held_out: int) -> tuple[list[str], list[str]]:
    """The photos to train on, and those kept out. The choice does not follow the seed, so that runs compare."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder of photos")
    paths = sorted(images_in(folder), key=lambda path: hashlib.sha256(os.fsencode(Path(path).name)).digest())
    if len(paths) < 2 * held_out:
        raise ValueError(f"{folder} has {len(paths)} photos. Keeping {held_out} out of training takes twice as many")
    return paths[held_out:], paths[:held_out]
