"""Classifying image files."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..engines.optimize import optimize
from ..loading.labels import class_names
from ..weights.description import classifier_width, score_function
from .images import Photo, batches

Ranking = list[dict[str, Any]]


def check_classifier(model: Any) -> None:
    if not hasattr(model, "head") or not classifier_width(model) or not model.global_pool:
        raise ValueError("The model is a backbone with no classifier, so it predicts no classes")


@torch.no_grad()
def predict(
    model: Any, paths: Sequence[str], top_k: int = 5, batch_size: int = 16, precision: str | None = None
) -> Iterator[tuple[Photo, Ranking]]:
    """The best classes for each path, in order. `precision` runs the model through `optimize`."""
    check_classifier(model)
    names, run = class_names(model), None
    for photos, images in batches(model, paths, batch_size):
        rankings: list[Ranking] = []
        if images is not None:
            if run is None:
                # Checked on noise and not on the first photo, so that no result depends on the files' order.
                noise = torch.randn(images[:1].shape, generator=torch.Generator().manual_seed(0)).to(images)
                run = optimize(model, noise, precision) if precision else model
            logits = run(images).float()
            if not logits.isfinite().all():
                raise RuntimeError("The model's outputs are not finite")
            scores = logits.sigmoid() if score_function(model) == "sigmoid" else logits.softmax(dim=1)
            best = logits.topk(min(top_k, len(names))).indices  # Scores that round to 1 would tie.
            for indices, shares in zip(best.tolist(), scores.gather(1, best).tolist(), strict=True):
                ranked = zip(indices, shares, strict=True)
                rankings.append([{"index": i, "label": names[i], "probability": share} for i, share in ranked])
        remaining = iter(rankings)
        yield from ((photo, [] if photo.error else next(remaining)) for photo in photos)
