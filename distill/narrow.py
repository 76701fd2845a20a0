"""Fits each layer of a narrow student to do what the Swin's did, from the part of its input that is kept."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timm_cat.weights.checkpoint import Tensors
from timm_cat.weights.placement import Slot, head_channels, neurons, slots

from .survey import Place

_RIDGE = 0.05
_STEM_STEPS = 200


def _predictor(inputs: Tensor, targets: Tensor, guess: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regression, towards a multiple of the (inputs, targets) matrix `guess`."""
    centred = inputs - inputs.mean(0)
    gram, cross = centred.T @ centred, centred.T @ targets
    guess = guess * (guess * cross).sum() / (guess * (gram @ guess)).sum()
    ridge = _RIDGE * gram.diagonal().median() * torch.eye(len(gram), device=gram.device)
    matrix = guess + torch.linalg.solve(gram + ridge, cross - gram @ guess)
    return matrix, targets.mean(0) - inputs.mean(0) @ matrix


def _read(norm: nn.LayerNorm, layer: nn.Linear, basis: Tensor, sources: list[tuple[Place, Any, Tensor, Any]]) -> None:
    """`sources` are the Swin's layers that this one stands for: each one's place, norm, weight and bias."""
    seen = [F.layer_norm(place.rows @ basis, basis.shape[1:]) for place, *_ in sources]
    weights, biases = [], []
    for inputs, (place, their_norm, weight, bias) in zip(seen, sources, strict=True):
        matrix, offset = _predictor(inputs, place.rows, basis.T)
        weights.append(weight @ (matrix * their_norm.weight).T)
        biases.append(F.linear(offset * their_norm.weight + their_norm.bias, weight, bias))
    weight, bias = torch.cat(weights), torch.cat(biases)
    # Standard inputs suit both training and int8.
    spread, mean = torch.std_mean(torch.cat(seen), dim=0)
    norm.weight.copy_(1 / spread)
    layer.weight.copy_(weight * spread)
    if layer.bias is None:  # The norm's shift has to carry it.
        norm.bias.copy_(-mean / spread + torch.linalg.pinv(layer.weight, rtol=1e-3) @ (bias + weight @ mean))
    else:
        norm.bias.copy_(-mean / spread)
        layer.bias.copy_(bias + weight @ mean)


def _stem(ours: Any, theirs: Any, basis: Tensor, pixels: Tensor, sensitivity: Tensor) -> None:
    """The norm after the projection leaves no closed form."""
    patches = F.pixel_unshuffle(pixels, 4).permute(0, 2, 3, 1).flatten(0, 2)[::13]
    targets = theirs.norm(F.linear(patches, theirs.proj.weight.flatten(1), theirs.proj.bias)) @ basis
    affine = torch.cat([theirs.proj.weight.flatten(1), theirs.proj.bias[:, None]], dim=1)
    affine = basis.T @ ((affine - affine.mean(0)) * theirs.norm.weight[:, None])
    ours.proj.weight.copy_(affine[:, :-1].view_as(ours.proj.weight))
    ours.proj.bias.copy_(affine[:, -1])
    ours.norm.bias.copy_(theirs.norm.bias @ basis)
    ours.norm.weight.fill_(float((targets - ours.norm.bias).std()))
    sensitivity = basis.T @ sensitivity @ basis / sensitivity.diagonal().mean()
    optimizer = torch.optim.LBFGS(ours.parameters(), max_iter=_STEM_STEPS, line_search_fn="strong_wolfe")

    def error() -> Tensor:
        optimizer.zero_grad()
        wrong = ours.norm(F.linear(patches, ours.proj.weight.flatten(1), ours.proj.bias)) - targets
        loss = ((wrong @ sensitivity + wrong) * wrong).sum(1).mean()
        loss.backward()
        return loss.detach()

    ours.requires_grad_(True)
    optimizer.step(error)
    ours.requires_grad_(False).zero_grad()


def _attention(ours: Any, theirs: Any, basis: Tensor, heads: Tensor, norm: Place, projection: Place) -> None:
    kept, qkv = head_channels(heads), theirs.attn.qkv
    weight, bias = (tensor.unflatten(0, (3, -1))[:, kept].flatten(0, 1) for tensor in (qkv.weight, qkv.bias))
    _read(ours.norm1, ours.attn.qkv, basis, [(norm, theirs.norm1, weight, bias)])
    # The heads that are kept stand in for the others.
    mixed = projection.rows
    matrix, offset = _predictor(mixed[:, kept], mixed, torch.eye(mixed.shape[1], device=mixed.device)[kept])
    ours.attn.proj.weight.copy_(basis.T @ theirs.attn.proj.weight @ matrix.T)
    ours.attn.proj.bias.copy_(theirs.attn.proj(offset) @ basis)


def _mlp(ours: Any, blocks: Any, stage: int, slot: Slot, plan: Tensors, places: dict[str, Place]) -> None:
    basis, sources = plan[f"basis.{stage}"].float(), []
    for index, kept in neurons(plan, stage, slot):
        place, first = places[f"layers.{stage}.blocks.{index}.norm2"], blocks[index].mlp.fc1
        sources.append((place, blocks[index].norm2, first.weight[kept], first.bias[kept]))
    _read(ours.norm2, ours.mlp.fc1, basis, sources)
    if slot.mlp is not None:
        ours.mlp.fc2.bias.copy_(blocks[slot.mlp].mlp.fc2.bias @ basis)


@torch.no_grad()
def fit_narrow(student: Any, swin: Any, plan: Tensors, places: dict[str, Place], pixels: Tensor) -> None:
    """Changes the student, whose weights are as placed."""
    bases = [plan[f"basis.{stage}"].float() for stage in range(len(swin.layers))]
    _stem(student.patch_embed, swin.patch_embed, bases[0], pixels, places["patch_embed.norm"].sensitivity)
    for stage, (ours, theirs, basis) in enumerate(zip(student.stages, swin.layers, bases, strict=True)):
        if stage:
            norm, weight = theirs.downsample.norm, basis.T @ theirs.downsample.reduction.weight
            source = places[f"layers.{stage}.downsample.norm"], norm, weight, None
            _read(ours.downsample.norm, ours.downsample.reduction, torch.block_diag(*4 * [bases[stage - 1]]), [source])
        for slot in slots(stage, len(theirs.blocks), len(ours.blocks)):
            block, prefix = student.get_submodule(slot.name), f"layers.{stage}.blocks.{slot.attention}"
            if slot.attention is not None:
                heads, seen = plan[f"heads.{stage}.{slot.attention}"], (f"{prefix}.norm1", f"{prefix}.attn.proj")
                _attention(block, theirs.blocks[slot.attention], basis, heads, *(places[name] for name in seen))
            _mlp(block, theirs.blocks, stage, slot, plan, places)
    source = places["norm"], swin.norm, swin.head.fc.weight, swin.head.fc.bias
    _read(student.norm, student.head.fc, bases[-1], [source])
