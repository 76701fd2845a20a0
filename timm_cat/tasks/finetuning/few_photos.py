"""With few photos, the head is fitted directly and only the last layers train."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.models import group_parameters

from ..embed import pooled_features

_L2 = 1.0  # On the summed loss, as in scikit-learn's logistic regression.
_TRAINED_SHARE = 0.25


def fit_head(model: Any, samples: list[tuple[str, int]]) -> None:
    """Logistic regression on the frozen features. Every class weighs as it does in training."""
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


def freeze_early_layers(model: Any) -> None:
    """Leaves CAT's last stage, or the last quarter of a ViT's blocks."""
    stem, *groups = group_parameters(model, model.group_matcher(coarse=True), return_values=True).values()
    body = len(model.stages if hasattr(model, "stages") else model.blocks)
    for group in (stem, *groups[: body - max(round(_TRAINED_SHARE * body), 1)]):
        for parameter in group:
            parameter.requires_grad_(False)
