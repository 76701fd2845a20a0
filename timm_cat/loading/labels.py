"""Class names."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from timm.data import ImageNetInfo
from timm.data.readers.class_map import load_class_map
from timm.data.readers.reader_image_folder import find_images_and_targets

from ..weights.checkpoint import listed
from ..weights.description import classifier_width
from .training_run import is_train_py

Labels = str | os.PathLike[str] | Sequence[str] | Mapping[Any, Any]
MAX_FILE_BYTES = 64 << 20
_STATE_THE_ORDER = "State the order with --labels FILE (labels=), a file with one name on each line"


@cache
def imagenet_names() -> tuple[str, ...]:
    info = ImageNetInfo()
    return tuple(info.index_to_description(index) for index in range(info.num_classes()))


def _in_order(names: Any) -> list[str]:
    """From a list, a mapping from index to name, or one from name to index."""
    if isinstance(names, Mapping):
        by_name = all(isinstance(value, int) for value in names.values())
        by_index: dict[str, list[Any]] = {}
        for key, value in names.items():
            by_index.setdefault(str(value if by_name else key), []).append(key if by_name else value)
        if gaps := [index for index in range(len(by_index)) if str(index) not in by_index]:
            raise ValueError(f"no name has the index {gaps[0]}. Indices count from 0")
        groups = [by_index[str(index)] for index in range(len(by_index))]
        names = [" / ".join(map(str, group)) if by_name else group[0] for group in groups]
    if (
        isinstance(names, str)
        or not hasattr(names, "__iter__")
        or any(isinstance(n, list | dict | None) for n in names)
    ):
        raise ValueError("expected a list of names, or a mapping between names and indices")
    return [str(name) for name in names]


def _names_in_file(path: Path) -> list[str]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"a file of class names may have at most {MAX_FILE_BYTES >> 20} MiB")
    if path.suffix.lower() == ".pkl":
        return _in_order(load_class_map(str(path)))  # timm's reader refuses a pickle that names any code.
    if path.suffix.lower() == ".json":
        try:
            names = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"it is not valid JSON ({error})") from None
        return _in_order(names.get("id2label", names) if isinstance(names, dict) else names)
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text or "\ufffd" in text:
        raise ValueError("a class map must be UTF-8 text, with one name on each line")
    names = [line.strip() for line in text.rstrip().split("\n")]
    if "" in names:
        raise ValueError(f"line {names.index('') + 1} is empty. A class map has one name on each line")
    return names


def _split_folder(folder: Path, run: dict[str, Any]) -> Path:
    splits = (Path(run.get("train_split") or "train").name, "train", "training")
    return next((folder / split for split in splits if (folder / split).is_dir()), folder)


def _subfolders(folder: Path) -> list[str]:
    return sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and not entry.name.startswith("."))


def _class_map_of_run(class_map: str, folder: Path, present: list[str]) -> list[str]:
    places = [Path(class_map), folder / class_map, folder / Path(class_map).name, folder.parent / Path(class_map).name]
    path = next((place for place in places if place.is_file()), None)
    names = _names_in_file(path) if path else []
    if not {part for name in names for part in name.split(" / ")} & set(present):
        fault = "names none of these classes" if path else "is not here"
        raise ValueError(f"the run took its order from the class map {class_map}, which {fault}. {_STATE_THE_ORDER}")
    return names


def _names_in_folder(folder: Path, num_classes: int, run: dict[str, Any], known: Any) -> list[str]:
    run = run if is_train_py(run) else {}
    folder = _split_folder(folder, run)
    timms, torchvisions = list(find_images_and_targets(str(folder))[1]), _subfolders(folder)
    reader, is_prefixed, _ = (run.get("dataset") or "").lower().partition("/")
    if run and is_prefixed and reader == "torch":
        return torchvisions
    if run.get("class_map"):
        return _class_map_of_run(run["class_map"], folder, timms + torchvisions)
    if run and not (is_prefixed and reader in ("hfds", "hfids", "tfds", "wds")):
        return timms
    if known and sorted(known) in (sorted(timms), torchvisions):
        return list(known)
    if timms != torchvisions and len(timms) == len(torchvisions) == num_classes:
        at = next(i for i, (a, b) in enumerate(zip(timms, torchvisions, strict=True)) if a != b)
        raise ValueError(
            f"the order of these classes is ambiguous, and the weights do not tell it: class {at} is "
            f"{timms[at]!r} to timm and {torchvisions[at]!r} to torchvision. {_STATE_THE_ORDER}"
        )
    return torchvisions if len(torchvisions) == num_classes else timms


def read_labels(labels: Labels, num_classes: int, run: dict[str, Any], known: Any = None) -> list[str]:
    """`run` is a training checkpoint's `args`, and `known` the names that the model came with."""
    source = os.fspath(labels) if isinstance(labels, str | os.PathLike) else None
    try:
        if source is None:
            names = _in_order(labels)
        elif Path(source).is_dir():
            names = _names_in_folder(Path(source), num_classes, run, known)
        else:
            names = _names_in_file(Path(source))
        if len(names) != num_classes:
            raise ValueError(f"{len(names)} class names ({listed(names)}) for a model of {num_classes} classes")
    except ValueError as error:
        raise ValueError(f"{source or 'labels'}: {error}") from error
    return names


def names_of_run(run: dict[str, Any], inherited: Any) -> list[str] | None:
    """A run's classes need not be those of the model that it began with, whose names hold only if its data has them."""
    if "," in (run.get("target_key") or ""):  # A multi-label run with one field for each class.
        return [name.strip() for name in run["target_key"].split(",")]
    folder = run.get("data_dir") or run.get("data")
    with suppress(OSError, ValueError):
        if inherited and folder and _subfolders(_split_folder(Path(folder), run)) == sorted(inherited):
            names = read_labels(folder, len(inherited), run)
            return names if sorted(names) == sorted(inherited) else None
    return None


def class_names(model: Any, described: bool = True) -> list[str]:
    """The names in the model's cfg, or placeholders. A count of 1,000 is no proof of ImageNet."""
    count, names = classifier_width(model), model.pretrained_cfg.get("label_names") or ()
    if isinstance(names, dict):
        names = [names.get(str(index), names.get(index, index)) for index in range(count)]
    if len(names) != count:
        return [f"class {index}" for index in range(count)]
    descriptions = (described and model.pretrained_cfg.get("label_descriptions")) or {}
    return [str(descriptions.get(name, name)) for name in names]
