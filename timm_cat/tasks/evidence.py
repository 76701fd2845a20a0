"""Which places in a photo speak for a class."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..engines.modes import evaluating
from ..layers.patches import patch_grid
from ..models import CAT
from .attention_maps import recording


def _shares_of_logit(model: Any, images: Tensor, index: int) -> Tensor:
    """With mean pooling this is the head applied to each token, less the bias, over the number of tokens."""
    with torch.no_grad(), evaluating(model):
        features = model.forward_features(images)
        with torch.enable_grad():
            (slopes,) = torch.autograd.grad(model.forward_head(features.requires_grad_())[0, index], features)
        return (slopes * features)[0].sum(dim=0 if isinstance(model, CAT) else 1)


@torch.enable_grad()
def _useful_attention(model: Any, images: Tensor, index: int) -> Tensor:
    """The class token's attention times its gradient, summed over layers and heads."""
    with recording(model) as recordings:
        logit = model(images.clone().requires_grad_())[0, index]
    weights = [record.weights for record in recordings.values()]
    pairs = zip(torch.autograd.grad(logit, weights), weights, strict=True)
    return torch.stack([(slope * each.detach())[0, :, 0] for slope, each in pairs]).sum(dim=(0, 1))


def class_evidence(model: Any, pixels: Tensor, index: int) -> Tensor:
    """A value for each place of the last feature map. A class token has no place, so its attention stands in."""
    images = pixels[None].to(next(model.parameters()))
    measure = _useful_attention if model.global_pool == "token" else _shares_of_logit
    evidence = measure(model, images, index).float().cpu()
    if isinstance(model, CAT):
        return evidence
    grid = patch_grid(pixels.shape[1:], model.patch_embed.patch_size)
    return evidence[-math.prod(grid) :].view(grid)


def over_pixels(model: Any, evidence: Tensor, size: torch.Size) -> Tensor:
    """The last row and column of tokens may reach past the image."""
    stride = model.feature_info[-1]["reduction"] if isinstance(model, CAT) else model.patch_embed.patch_size
    return F.interpolate(evidence[None, None], scale_factor=stride, mode="bicubic")[0, 0, : size[0], : size[1]]
