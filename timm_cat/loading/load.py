"""`load_model`: a ready model from a weight file, a Hub folder or a name."""

import os
from pathlib import Path
from typing import Any

from ..weights.checkpoint import Checkpoint, Facts
from ..weights.preprocessing import PREPROCESSING_KEYS
from ..weights.read import read_checkpoint
from ..weights.sources import WEIGHT_FILES, fetch, file_in_folder
from .build import build_resolved, split_feature_args
from .labels import Labels, read_labels
from .resolve import resolve
from .variants import ARCHITECTURES, CLASSES, is_name, read_name


def _locate(source: str) -> str | Path:
    """What `timm.create_model` would call the source, or the path of a lone file."""
    path = Path(source)
    if path.is_dir():
        return f"local-dir:{source}" if (path / "config.json").exists() else file_in_folder(path)
    if path.exists():
        is_in_folder = path.name in WEIGHT_FILES[:2] and path.with_name("config.json").exists()
        return f"local-dir:{path.parent}" if is_in_folder else path
    if is_name(source):
        return source
    raise FileNotFoundError(
        f"{source}: no such file or folder, nor one of timm-cat's models: {', '.join(ARCHITECTURES)}"
    )


def _read(
    path: str | os.PathLike[str], model: str | None = None, cache_dir: Any = None, **choices: Any
) -> tuple[Checkpoint, Facts, bool]:
    """The weights, what the caller's name for them says, and whether they are a lone file."""
    source = _locate(os.fspath(path))
    if isinstance(source, Path):
        checkpoint = read_checkpoint(source, **choices)
        return checkpoint, read_name(model, cache_dir, for_file=True) if model else Facts(), True
    named = read_name(source, cache_dir)
    if model and read_name(model, cache_dir).variant != named.variant:
        raise ValueError(f"{path} is a {named.variant}, not a {model}")
    return fetch(named.cfg, cache_dir, **choices), named, False


def outline(path: str | os.PathLike[str]) -> Any:
    """What `load_model` would return, on the meta device."""
    checkpoint, named, is_file = _read(path)
    weights = resolve(checkpoint, named, Facts(), is_file)
    model = CLASSES[weights.variant](**weights.args, device="meta")
    model.pretrained_cfg = weights.cfg
    return model


def load_model(
    path: str | os.PathLike[str],
    *,
    model: str | None = None,
    labels: Labels | None = None,
    use_ema: bool | None = None,
    key: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    **overrides: Any,
) -> Any:
    """Returns the model in eval mode, with its preprocessing and class names in `pretrained_cfg`.

    Args:
        path: A weight file, a Hub folder, or a name that `timm.create_model` takes.
        model: The registered name of a file's architecture, in place of reading it from the file.
        labels: Class names, a file of them, or the training folder.
        use_ema: Whether to take a training checkpoint's EMA weights. By default, once they have caught up.
        key: Which model to take from a file that holds several.
        cache_dir: Where downloads go.
        overrides: Model arguments, and `input_size`, `crop_pct`, `crop_mode`, `interpolation`, `mean` or `std`.
    """
    overrides, features = split_feature_args({name: value for name, value in overrides.items() if value is not None})
    preprocessing = {name: overrides.pop(name) for name in PREPROCESSING_KEYS if name in overrides}
    checkpoint, named, is_file = _read(path, model, cache_dir, use_ema=use_ema, key=key)
    weights = resolve(checkpoint, named, Facts(None, overrides, preprocessing), is_file, cache_dir)
    names = None
    if labels is not None:
        known = weights.cfg.get("label_names")
        names = read_labels(labels, weights.args["num_classes"], checkpoint.trainer_args, known)
    loaded = build_resolved(weights, features)
    if names is not None:
        loaded.pretrained_cfg.update(label_names=names, label_descriptions=None)
    return loaded.eval()
