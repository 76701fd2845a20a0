"""How good a classifier is on labelled photos, and where it errs."""

import logging
import os
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from timm.data import ImageNetInfo

from ..engines.modes import evaluating
from ..loading.labels import class_names, imagenet_names
from ..weights.checkpoint import listed
from .class_folders import VALIDATION, Classes, find_split, read_classes
from .predict import check_classifier, predict


class Mistake(NamedTuple):
    file: str
    actual: int
    predicted: int
    probability: float


@dataclass
class Evaluation:
    names: list[str]
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)  # Photos, by actual and predicted class.
    mistakes: list[Mistake] = field(default_factory=list)  # The most confident first.
    unreadable: dict[str, str] = field(default_factory=dict)

    @property
    def images(self) -> int:
        return self.confusion.total()

    @property
    def top1(self) -> float:
        return (self.images - len(self.mistakes)) / self.images

    def by_class(self) -> list[dict[str, Any]]:
        """The classes that have photos. One that was never predicted has no precision."""
        actual: Counter[int] = Counter()
        predicted: Counter[int] = Counter()
        for (row, column), count in self.confusion.items():
            actual[row] += count
            predicted[column] += count
        return [
            {
                "index": index,
                "label": self.names[index],
                "images": actual[index],
                "precision": self.confusion[index, index] / predicted[index] if predicted[index] else None,
                "recall": self.confusion[index, index] / actual[index],
            }
            for index in sorted(actual)
        ]

    def summary(self) -> str:
        error = (self.top1 * (1 - self.top1) / self.images) ** 0.5
        return f"Top-1: {self.top1:.2%} of {self.images:,} photos (standard error {100 * error:.1f} points)"


def _loosely(name: str) -> str:
    """macOS decomposes accents in file names, and people write spaces as underscores."""
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ").strip()


def match_classes(model: Any, folders: list[str]) -> dict[str, int]:
    """Each folder's class: by its exact name, else by a loose one, else by an ImageNet synset or synonym."""
    names = class_names(model)
    spellings = [[[name] for name in each] for each in (names, class_names(model, described=False))]
    if tuple(names) == imagenet_names():
        spellings += [[[synset] for synset in ImageNetInfo().label_names()], [name.split(", ") for name in names]]
    tables = []
    for spelling in spellings:
        for normalise in (str, _loosely):
            table = defaultdict(set)
            for index, aliases in enumerate(spelling):
                for alias in aliases:
                    table[normalise(alias)].add(index)
            tables.append((normalise, table))
    found = {name: next(filter(None, (table.get(key(name)) for key, table in tables)), set()) for name in folders}
    if unknown := [repr(name) for name in folders if not found[name]]:
        advice = " It has no names of its own: pass --labels (labels=)" if names[0] == "class 0" else ""
        raise ValueError(f"The folder {listed(unknown)} matches none of the model's classes ({listed(names)}).{advice}")
    if ambiguous := [repr(name) for name in folders if len(found[name]) > 1]:
        raise ValueError(f"The folder {listed(ambiguous)} matches more than one of the model's classes")
    return {name: min(indices) for name, indices in found.items()}


def evaluate_classes(model: Any, classes: Classes, batch_size: int = 16, precision: str | None = None) -> Evaluation:
    check_classifier(model)
    result = Evaluation(class_names(model))
    if len(result.names) == 1:
        raise ValueError("The model has a single output, and top-1 needs one for each of two or more classes")
    indices = match_classes(model, list(classes))
    paths = [path for group in classes.values() for path in group]
    labels = (indices[name] for name, group in classes.items() for _ in group)
    with evaluating(model):
        for (photo, ranking), actual in zip(predict(model, paths, 1, batch_size, precision), labels, strict=True):
            if photo.error:
                result.unreadable[photo.path] = photo.error
                continue
            result.confusion[actual, ranking[0]["index"]] += 1
            if ranking[0]["index"] != actual:
                result.mistakes.append(Mistake(photo.path, actual, ranking[0]["index"], ranking[0]["probability"]))
    if not result.images:
        raise ValueError(f"None of the photos can be read: {listed(f'{p}: {e}' for p, e in result.unreadable.items())}")
    result.mistakes.sort(key=lambda mistake: -mistake.probability)
    return result


def read_labelled(data: str | os.PathLike[str]) -> Classes:
    folder = find_split(Path(data), VALIDATION) or Path(data)
    classes = read_classes(folder)
    if len(classes) == 1:
        logging.getLogger("timm_cat").warning("%s has only one class, %r, so precision says nothing", folder, *classes)
    return classes


def evaluate(
    model: Any, data: str | os.PathLike[str], batch_size: int = 16, precision: str | None = None
) -> Evaluation:
    """Classifies the photos in `data`'s class folders, or in those of its validation split."""
    return evaluate_classes(model, read_labelled(data), batch_size, precision)
