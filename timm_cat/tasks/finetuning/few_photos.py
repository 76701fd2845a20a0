"""With few photos, the recipe's few updates would not even fit a new head. So that is fitted first, directly."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from ..embed import pooled_features

LIMIT = 1000  # Training photos.
# Smoothing would pull the fitted head away from its best.
_SETTINGS = {"lr": 5e-5, "batch_size": 16, "scale": [0.5, 1.0], "smoothing": 0.0}
_L2 = 100.0  # On the summed loss. So strong a penalty leaves the other layers something to learn.
_CPU_PIXELS = 5 * 112 * 112  # For each photo, over all epochs: 200 photos then take minutes on two cores.


def adapted(settings: dict[str, Any], input_size: tuple[int, ...], device: torch.device) -> dict[str, Any]:
    affordable = max(_CPU_PIXELS // math.prod(input_size[1:]), 1) if device.type == "cpu" else math.inf
    return settings | _SETTINGS | {"epochs": min(settings["epochs"], affordable)}


def fit_head(model: Any, samples: list[tuple[str, int]]) -> None:
    """Logistic regression on the frozen features."""
    paths, labels = [path for path, _ in samples], torch.tensor([label for _, label in samples])
    features = torch.cat([rows for _, rows in pooled_features(model, paths)])
    centre, head = features.mean(0), model.get_classifier()
    weight, bias = (torch.zeros(tensor.shape, requires_grad=True) for tensor in (head.weight, head.bias))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        misfit = F.cross_entropy(F.linear(features - centre, weight, bias), labels, reduction="sum")
        total = (misfit + _L2 / 2 * weight.square().sum()) / len(labels)
        total.backward()
        return total

    optimizer.step(loss)
    with torch.no_grad():
        head.weight.copy_(weight)
        head.bias.copy_(bias - weight @ centre)
