"""A model's card. Whatever came from a user or a file goes into a code block, where it stays text."""

import json
import re
from collections.abc import Iterable
from typing import Any

from huggingface_hub import ModelCardData

from ..weights.preprocessing import PREPROCESSING_KEYS

_FAMILIES = {
    "cat": "A Cross Attention Transformer ([Lin et al. 2021](https://arxiv.org/abs/2106.05786))",
    "vit": "A Vision Transformer ([Dosovitskiy et al. 2020](https://arxiv.org/abs/2010.11929))",
}


def _block(lines: Iterable[str], language: str = "text") -> str:
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _settings(values: dict[str, Any]) -> str:
    return _block(f"{key}: {json.dumps(value)}" for key, value in values.items())


def check_licence(licence: str) -> None:
    """Only the Hub knows its whole list, and `push_folder` asks it."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", licence):
        raise ValueError(f"{licence!r} is not a Hub licence identifier, such as mit, apache-2.0, cc-by-4.0 or other")


def model_card(config: dict[str, Any], name: str) -> str:
    """`name` is what `timm.create_model` will take."""
    cfg = config["pretrained_cfg"]
    labels = cfg["label_names"]
    task = "image-classification" if labels else "image-feature-extraction"
    licence = str(cfg.get("license", "unknown"))
    metadata = ModelCardData(library_name="timm", license=licence, pipeline_tag=task, tags=[task, "timm", "timm-cat"])
    usage = [
        "import timm",
        "",
        f"model = timm.create_model({name!r}, pretrained=True).eval()",
        "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))",
    ]
    source = [cfg.get("description", "Not stated."), cfg.get("origin_url"), f"Licence: {licence}"]
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {config['architecture']}",
        f"{_FAMILIES[config['architecture'][:3]]} for timm. It loads wherever the timm-cat plugin is installed.",
        _block(usage, "python"),
        "## Source and licence",
        _block(str(line) for line in source if line),
        "## Architecture",
        _settings(config["model_args"]),
        "## Preprocessing",
        _settings({key: cfg[key] for key in PREPROCESSING_KEYS}),
        "## Labels",
        _block(f"{index}: {label}" for index, label in enumerate(labels)) if labels else "It has no classifier.",
    ]
    return "\n\n".join(sections) + "\n"
