"""Class names."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from timm.data import ImageNetInfo
from timm.data.readers.reader_image_folder import find_images_and_targets

from .weights.checkpoint import listed

Labels = str | os.PathLike[str] | Sequence[str]


@cache
def imagenet_names() -> tuple[str, ...]:
    info = ImageNetInfo()
    return tuple(info.index_to_description(index) for index in range(info.num_classes()))


def _names_in_folder(folder: Path) -> list[str]:
    folder = next((folder / split for split in ("train", "training") if (folder / split).is_dir()), folder)
    return list(find_images_and_targets(str(folder))[1])  # In the order that train.py gave them.


def _names_in_file(path: Path) -> list[str]:
    try:
        names = [line.strip() for line in path.read_text(encoding="utf-8-sig").rstrip().split("\n")]
    except UnicodeDecodeError:
        raise ValueError(f"{path}: a class map must be UTF-8 text, with one name on each line") from None
    if "" in names:
        raise ValueError(f"{path}: line {names.index('') + 1} is empty. A class map has one name on each line")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{path}: more than one class is named {listed(repeated)}")
    if "\0" in names[0]:
        raise ValueError(f"{path}: a class map must be UTF-8 text, with one name on each line")
    return names


def read_labels(labels: Labels, num_classes: int) -> list[str]:
    """Names from a list, a class-map file, or the training folder."""
    if isinstance(labels, str | os.PathLike):
        source = str(labels)
        names = _names_in_folder(Path(labels)) if Path(labels).is_dir() else _names_in_file(Path(labels))
    else:
        source, names = "labels", [str(name) for name in labels]
    if len(names) != num_classes:
        raise ValueError(f"{source}: {len(names)} class names ({listed(names)}) for a model of {num_classes} classes")
    return names


def class_names(model: Any) -> list[str]:
    """The names in the model's cfg, or placeholders. A count of 1,000 is no proof of ImageNet."""
    names = model.pretrained_cfg.get("label_names") or ()
    if isinstance(names, dict):
        names = [names.get(str(index), names.get(index, index)) for index in range(model.num_classes)]
    if len(names) != model.num_classes:
        return [f"class {index}" for index in range(model.num_classes)]
    descriptions = model.pretrained_cfg.get("label_descriptions") or {}
    return [str(descriptions.get(name, name)) for name in names]
