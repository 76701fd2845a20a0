"""Refits a narrow student layer by layer, to follow the Swin from what its own earlier layers give."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timm_cat.weights.checkpoint import Tensors
from timm_cat.weights.placement import Slot, head_channels, neurons, slots

_MOST_TOKENS = 30_000
_RIDGES = (0.003, 0.03, 0.3, 3.0)


def _sample(tokens: Tensor) -> Tensor:
    """Rows in the images' order, and the same ones from every map of one size."""
    rows = tokens.flatten(0, -2)
    chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:_MOST_TOKENS]
    return rows[chosen.sort().values]


def _in_parts(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.cat([function(part) for part in x.split(8)])


def _solve(gram: Tensor, cross: Tensor, ridge: float) -> Tensor:
    penalty = ridge * (gram.diagonal() + gram.diagonal().mean()) / 2
    return torch.cholesky_solve(cross, torch.linalg.cholesky(gram + penalty.diag()))


def refit(layer: nn.Linear, inputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> None:
    """Ridge regression towards the present weights, as strongly as suits the last fifth of the rows."""
    errors = targets - layer(inputs)
    weights = torch.ones_like(inputs[:, :1]) if weights is None else weights
    shares = weights.square() / weights.square().sum() * (layer.bias is not None)
    mean_input, mean_error = (shares * inputs).sum(0), (shares * errors).sum(0)
    inputs, errors = (inputs - mean_input) * weights, (errors - mean_error) * weights
    cut = len(inputs) * 4 // 5
    gram, cross = inputs[:cut].T @ inputs[:cut], inputs[:cut].T @ errors[:cut]
    other_gram, other_cross = inputs[cut:].T @ inputs[cut:], inputs[cut:].T @ errors[cut:]

    def unseen_error(ridge: float) -> float:
        change = _solve(gram, cross, ridge)
        return float((change * (other_gram @ change - 2 * other_cross)).sum())

    change = _solve(gram + other_gram, cross + other_cross, min(_RIDGES, key=unseen_error))
    layer.weight.add_(change.T)
    if layer.bias is not None:
        layer.bias.add_(mean_error - mean_input @ change)


class _Trace(NamedTuple):
    """One of the Swin's blocks at work."""

    attention_input: Tensor  # Sampled rows, as is the MLP's input.
    attention_output: Tensor
    mlp_input: Tensor
    mlp_output: Tensor
    weak_output: Tensor  # The part of that from the neurons that go to the spare MLP.


def _trace(block: Any, x: Tensor, weak: Tensor) -> _Trace:
    def mlp(part: Tensor) -> Tensor:
        hidden = block.mlp.act(block.mlp.fc1(block.norm2(part)))
        return torch.stack([block.mlp.fc2(hidden), F.linear(hidden[..., weak], block.mlp.fc2.weight[:, weak])], dim=1)

    attended = _in_parts(lambda part: block._attn(block.norm1(part)), x)
    after = x + attended
    return _Trace(block.norm1(_sample(x)), attended, block.norm2(_sample(after)), *_in_parts(mlp, after).unbind(1))


class Follower:
    """`x` holds the student's tokens, and `goal` the Swin's at the same point."""

    def __init__(self, student: Any, swin: Any, plan: Tensors, pixels: Tensor) -> None:
        self.student, self.swin, self.plan = student, swin, plan
        self.x, self.goal = _in_parts(student.patch_embed, pixels), _in_parts(swin.patch_embed, pixels)

    def _write(self, stage: int, layer: nn.Linear, inputs: Tensor) -> None:
        goal = _sample(self.goal)
        # The next norm divides each token by its size, so the few huge ones count no more than the rest.
        sizes = goal.std(1, keepdim=True)
        missing = goal @ self.plan[f"basis.{stage}"].float() - _sample(self.x)
        refit(layer, inputs, missing, 1 / sizes.clamp(min=float(sizes.median())))

    def _attention(self, stage: int, block: Any, index: int, trace: _Trace) -> None:
        kept = head_channels(self.plan[f"heads.{stage}.{index}"])
        targets = self.swin.layers[stage].blocks[index].attn.qkv(trace.attention_input)
        refit(block.attn.qkv, block.norm1(_sample(self.x)), targets.unflatten(1, (3, -1))[..., kept].flatten(1))
        projection, block.attn.proj = block.attn.proj, nn.Identity()
        mixed = _in_parts(lambda part: block.attn(block.norm1(part)), self.x)
        block.attn.proj = projection
        self.goal = self.goal + trace.attention_output
        self._write(stage, projection, _sample(mixed))
        self.x = self.x + projection(mixed)

    def _mlp(self, stage: int, block: Any, slot: Slot, traces: dict[int, _Trace]) -> None:
        targets = []
        for index, kept in neurons(self.plan, stage, slot):
            first, trace = self.swin.layers[stage].blocks[index].mlp.fc1, traces[index]
            targets.append(F.linear(trace.mlp_input, first.weight[kept], first.bias[kept]))
            self.goal = self.goal + (trace.weak_output if slot.mlp is None else trace.mlp_output - trace.weak_output)
        inputs = block.norm2(_sample(self.x))
        refit(block.mlp.fc1, inputs, torch.cat(targets, dim=1))
        self._write(stage, block.mlp.fc2, block.mlp.act(block.mlp.fc1(inputs)))
        self.x = self.x + _in_parts(lambda part: block.mlp(block.norm2(part)), self.x)

    def merge(self, stage: int) -> None:
        ours = self.student.stages[stage].downsample
        self.goal = _in_parts(self.swin.layers[stage].downsample, self.goal)
        targets = _sample(self.goal) @ self.plan[f"basis.{stage}"].float()
        refit(ours.reduction, ours.norm(_sample(ours.group(self.x))), targets)
        self.x = _in_parts(ours, self.x)

    def blocks(self, stage: int) -> None:
        theirs = self.swin.layers[stage].blocks
        order = list(slots(stage, len(theirs), len(theirs) // 2))
        for first in range(0, len(order), 3):
            traces, x = {}, self.goal
            for index, weak in neurons(self.plan, stage, order[first + 1]):
                traces[index] = _trace(theirs[index], x, weak)
                x = x + traces[index].attention_output + traces[index].mlp_output
            for slot in order[first : first + 3]:
                block = self.student.get_submodule(slot.name)
                if slot.attention is not None:
                    self._attention(stage, block, slot.attention, traces[slot.attention])
                self._mlp(stage, block, slot, traces)
