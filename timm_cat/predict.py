"""Classifying image files."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import UnidentifiedImageError
from torch import Tensor

from .fast import optimize
from .images import Preprocessor
from .labels import class_names


@dataclass
class Prediction:
    path: Path
    pixels: Tensor | None = None
    error: str | None = None
    top: list[dict[str, Any]] = field(default_factory=list)


def _read(preprocess: Preprocessor, path: Path) -> Prediction:
    try:
        return Prediction(path, preprocess(path))
    except UnidentifiedImageError:
        return Prediction(path, error="not an image in a format that Pillow reads")
    except Exception as error:  # Damaged bytes can make a decoder raise anything.
        return Prediction(path, error=getattr(error, "strerror", None) or str(error))


def _batches(preprocess: Preprocessor, paths: Sequence[Path], batch_size: int) -> Iterator[list[Prediction]]:
    """Decodes each batch while the one before it is in use."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        current: list[Future[Prediction]] = []
        for start in range(0, len(paths) + batch_size, batch_size):
            upcoming = [pool.submit(_read, preprocess, path) for path in paths[start : start + batch_size]]
            yield [future.result() for future in current]
            current = upcoming


@torch.no_grad()
def predict(
    model: Any, paths: Sequence[Path], top_k: int = 5, batch_size: int = 16, precision: str | None = None
) -> Iterator[Prediction]:
    """One prediction for each path, in order. `precision` runs the model through `optimize`."""
    if not getattr(model, "num_classes", 0) or not model.global_pool:
        raise ValueError("The model is a backbone with no classifier, so it predicts no classes")
    names, like = class_names(model), next(model.parameters())
    run = None
    for batch in _batches(Preprocessor(model), paths, batch_size):
        if pixels := [item.pixels for item in batch if item.pixels is not None]:
            images = torch.stack(pixels).to(like)
            if run is None:
                run = optimize(model, images[:1], precision) if precision else model
            best = run(images).float().softmax(dim=1).topk(min(top_k, len(names)))
            if not best.values.isfinite().all():
                raise RuntimeError("The model's outputs are not finite")
            readable = (item for item in batch if item.pixels is not None)
            for item, indices, shares in zip(readable, best.indices.tolist(), best.values.tolist(), strict=True):
                ranked = zip(indices, shares, strict=True)
                item.top = [{"index": index, "label": names[index], "probability": share} for index, share in ranked]
        yield from batch
