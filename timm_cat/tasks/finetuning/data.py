"""The photos of a run: found, checked and split."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image
from timm.utils import natural_key
from torch.utils.data import Dataset
from tqdm import tqdm

from ...weights.checkpoint import listed
from ..class_folders import TRAINING, VALIDATION, Classes, find_split, read_classes, refuse_empty
from ..images import Preprocessor, reason

_FILES_AT_ONCE = 256


def find_photos(data: Path) -> tuple[Classes, Classes | None]:
    """For training, and for validation where the folder has such a split."""
    training_folder, validation_folder = find_split(data, TRAINING), find_split(data, VALIDATION)
    if validation_folder and not training_folder:
        raise ValueError(f"{data} has the split {validation_folder.name}, but none named {TRAINING[0]}")
    training = read_classes(training_folder or data)
    if len(training) == 1:
        raise ValueError(f"{training_folder or data} has only one class, {listed(map(repr, training))}, and needs two")
    validation = read_classes(validation_folder) if validation_folder else None
    if unknown := [repr(name) for name in validation or () if name not in training]:
        raise ValueError(f"The folder {listed(unknown)} in {validation_folder} matches no class in {training_folder}")
    return training, validation


def without_unreadable(classes: Classes, preprocess: Preprocessor) -> Classes:
    """Names each such file now, rather than fail an hour into the run."""

    def faults(paths: list[str]) -> dict[str, str]:
        found = {}
        for path in paths:
            try:
                preprocess.read(path)
            except Exception as error:  # Damaged bytes can make a decoder raise anything.
                found[path] = reason(error)
        return found

    paths = [path for group in classes.values() for path in group]
    groups = [paths[start : start + _FILES_AT_ONCE] for start in range(0, len(paths), _FILES_AT_ONCE)]
    with ThreadPoolExecutor() as pool:
        results = tqdm(pool.map(faults, groups), "Checking the photos", len(groups), leave=False, disable=None)
        unreadable = {path: why for found in results for path, why in found.items()}
    for path, why in unreadable.items():
        logging.getLogger("timm_cat").warning("Leaving out %r: %s", path, why)
    readable = {name: [path for path in group if path not in unreadable] for name, group in classes.items()}
    refuse_empty(readable, "No photo can be read in")
    return readable


class Photos(Dataset[tuple[Any, int]]):
    """timm's `ImageDataset`, in its order, but read as `predict` reads. `create_loader` sets the transform."""

    def __init__(self, classes: Classes, preprocess: Preprocessor) -> None:
        samples = [(path, label) for label, paths in enumerate(classes.values()) for path in paths]
        self.samples = sorted(samples, key=lambda sample: natural_key(sample[0]))
        self.preprocess = preprocess
        self.transform: Any = Image.Image.copy

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.samples[index]
        return self.transform(self.preprocess.read(path)), label
