"""Labelled photos: a folder for each class, perhaps inside a folder for each split."""

import os
import random
from pathlib import Path

from timm.utils import natural_key

from ..weights.checkpoint import listed
from .images import SUFFIXES, images_in

Classes = dict[str, list[str]]  # Each class's files.
TRAINING = ("train", "training")
VALIDATION = ("validation", "val", "valid", "eval", "evaluation", "test")
VALIDATION_SHARE = 0.1


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")
    return [entry for entry in os.scandir(folder) if not entry.name.startswith(".") and entry.name != "__MACOSX"]


def find_split(folder: Path, names: tuple[str, ...]) -> Path | None:
    """A split holds class folders, which tells it from a class named `train`."""
    folders = {entry.name.lower(): Path(entry) for entry in _visible(folder) if entry.is_dir()}
    splits = (folders[name] for name in names if name in folders)
    return next((split for split in splits if any(entry.is_dir() for entry in _visible(split))), None)


def read_classes(folder: Path) -> Classes:
    """In timm's order."""
    entries = _visible(folder)
    names = sorted((entry.name for entry in entries if entry.is_dir()), key=natural_key)
    if not names:
        raise ValueError(f"{folder} has no class folders: put each class's photos in a folder with its name")
    if loose := sorted(entry.name for entry in entries if entry.name.lower().endswith(SUFFIXES) and not entry.is_dir()):
        raise ValueError(f"{folder} has photos that are in no class folder: {listed(loose)}")
    classes = {name: list(images_in(folder / name)) for name in names}
    refuse_empty(classes, f"{folder} has no photos of")
    return classes


def refuse_empty(classes: Classes, complaint: str) -> None:
    if empty := [repr(name) for name, paths in classes.items() if not paths]:
        raise ValueError(f"{complaint} the class {listed(empty)}: add some, or remove its folder")


def hold_out(classes: Classes, seed: int) -> tuple[Classes, Classes]:
    """For training and for validation. A class with a single photo keeps it for training."""
    training, validation = {}, {}
    for name, paths in classes.items():
        count = max(round(VALIDATION_SHARE * len(paths)), 1) if len(paths) > 1 else 0
        held = set(random.Random(f"{seed} {name}").sample(paths, count))
        training[name], validation[name] = (
            [path for path in paths if (path in held) == side] for side in (False, True)
        )
    return training, validation
