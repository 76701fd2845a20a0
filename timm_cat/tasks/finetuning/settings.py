"""The recipe that train.py reads too, and what depends on the photos."""

import statistics
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from PIL import Image

from ...layers.shapes import ceil_div
from ...models import CAT

_PACKAGE = Path(__file__).parents[2]
_SAMPLED_PHOTOS = 100


def recipe() -> dict[str, Any]:
    folder = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"  # Or a clone's.
    return yaml.safe_load((folder / "finetune.yaml").read_text(encoding="utf-8"))


def suitable_size(model: Any, photos: list[str]) -> int | None:
    """Half a CAT's own size for thumbnails, whose features suffer when they are enlarged further."""
    own, sides = min(model.pretrained_cfg["input_size"][1:]), []
    for path in photos[:: ceil_div(len(photos), _SAMPLED_PHOTOS)]:
        with suppress(Exception), Image.open(path) as image:  # Unreadable ones get named later.
            sides.append(min(image.size))
    return own // 2 if isinstance(model, CAT) and sides and 4 * statistics.median(sides) <= own else None


def suitable_window(side: int, trained: int) -> int:
    """The whole map if it is no larger than a window, or else the size near the trained one that pads it least."""
    if side <= trained + 1:
        return side
    return min((trained, trained + 1, max(trained - 1, 1)), key=lambda window: ceil_div(side, window) * window)


def sizing(model: Any, img_size: int) -> dict[str, Any]:
    """The model arguments for training at this size."""
    if not isinstance(model, CAT):
        return {"img_size": img_size}
    stages: Any = model.stages
    trained = [stage.blocks[0].cpsa.attn.window_size[0] for stage in stages]
    sides = [ceil_div(img_size, info["reduction"]) for info in model.feature_info]
    return {"img_size": img_size, "window_size": list(map(suitable_window, sides, trained))}
