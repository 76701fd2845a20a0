"""What a narrower CAT keeps of a Swin: a basis for each stage's tokens, and the heads and neurons that matter most."""

from typing import Any

import torch
from torch import Tensor

from timm_cat.weights.checkpoint import Tensors
from timm_cat.weights.placement import HEAD_DIM, head_channels

from .survey import Place

_BASIS_STEPS = 30
_DAMPING = 0.1  # The photos show only some of what a layer may meet.


def _damped(matrix: Tensor, share: float) -> Tensor:
    return matrix + share * matrix.diagonal().mean() * torch.eye(len(matrix), device=matrix.device)


def readers_of(swin: Any, places: dict[str, Place], stage: int) -> list[Place]:
    """The norms that see a stage's tokens."""
    blocks = range(len(swin.layers[stage].blocks))
    readers = [places[f"layers.{stage}.blocks.{index}.norm{n}"] for index in blocks for n in (1, 2)]
    return [*readers, places.get(f"layers.{stage + 1}.downsample.norm") or places["norm"]]


def _lost(basis: Tensor, readers: list[Place]) -> Tensor:
    """The cost of what no linear layer can recover from the kept directions, and of the norms seeing less."""
    total = torch.zeros((), device=basis.device)
    for reader in readers:
        covariance = _damped(reader.covariance, _DAMPING)
        whole, seen = (reader.sensitivity * covariance).sum(), covariance @ basis
        kept = torch.linalg.solve(basis.T @ seen, seen.T @ reader.sensitivity @ seen).trace()
        moment = reader.covariance + reader.mean.outer(reader.mean)
        length_lost = 1 - ((moment @ basis) * basis).sum() / moment.trace()
        total = total + whole - kept + whole * (length_lost / 3) ** 2
    return total


@torch.enable_grad()
def choose_basis(readers: list[Place], width: int) -> Tensor:
    """(Swin's width, `width`), with the largest components first."""
    covariances = torch.stack([reader.covariance for reader in readers])
    sensitivities = torch.stack([reader.sensitivity for reader in readers])
    weights = (sensitivities * covariances).sum((1, 2), keepdim=True)
    covariance = _damped((weights * covariances).sum(0) / weights.sum(), _DAMPING)
    root = torch.linalg.cholesky(_damped(sensitivities.sum(0), 0.02))
    directions = root @ torch.linalg.eigh(root.T @ covariance @ root)[1].flip(1)
    # LayerNorm removes the channels' mean, which takes one dimension from each model.
    kept, rest = torch.linalg.qr(directions - directions.mean(0))[0][:, :-1].tensor_split([width - 1], dim=1)
    tilt = torch.zeros(rest.shape[1], width - 1, device=kept.device, requires_grad=True)
    optimizer = torch.optim.Adam([tilt], lr=0.1 / width**0.5)
    for _ in range(_BASIS_STEPS):
        optimizer.zero_grad()
        _lost(torch.linalg.qr(kept + rest @ tilt)[0], readers).backward()
        optimizer.step()
    basis = torch.linalg.qr(kept + rest @ tilt.detach())[0]
    basis = basis @ torch.linalg.eigh(basis.T @ covariance @ basis)[1].flip(1)
    # A reflection takes the unused last axis to the mean's direction, and leaves the others nearly as they are.
    mirror = torch.full((width,), width**-0.5, device=basis.device)
    mirror[-1] += 1
    return basis @ (torch.eye(width, device=basis.device) - 2 * mirror.outer(mirror) / mirror.square().sum())[:-1]


def choose_heads(weight: Tensor, projection: Place, count: int) -> Tensor:
    """Drops, one by one, the head whose output the others can best make up for."""
    covariance = _damped(projection.covariance, 0.01)
    cost = weight.T @ projection.sensitivity @ weight
    explained = covariance @ cost @ covariance

    def kept_by(heads: list[int]) -> float:
        channels = head_channels(torch.tensor(heads, device=weight.device))
        return float(torch.linalg.solve(covariance[channels][:, channels], explained[channels][:, channels]).trace())

    heads = list(range(len(covariance) // HEAD_DIM))
    while len(heads) > count:
        heads = max(([head for head in heads if head != dropped] for dropped in heads), key=kept_by)
    return torch.tensor(heads, device=weight.device)


def rank_neurons(weight: Tensor, second_layer: Place) -> Tensor:
    strength = second_layer.rows.var(0) * ((second_layer.sensitivity @ weight) * weight).sum(0)
    return strength.argsort(descending=True)


def make_plan(swin: Any, places: dict[str, Place], embed_dim: int) -> Tensors:
    plan = {}
    for stage, layer in enumerate(swin.layers):
        width, prefix = embed_dim * 2**stage, f"layers.{stage}.blocks"
        plan[f"basis.{stage}"] = choose_basis(readers_of(swin, places, stage), width).half()
        for index, block in enumerate(layer.blocks):
            heads = choose_heads(block.attn.proj.weight, places[f"{prefix}.{index}.attn.proj"], width // HEAD_DIM)
            neurons = rank_neurons(block.mlp.fc2.weight, places[f"{prefix}.{index}.mlp.fc2"])
            plan[f"heads.{stage}.{index}"], plan[f"neurons.{stage}.{index}"] = heads.short(), neurons.short()
    return plan
