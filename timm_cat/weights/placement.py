"""Where a Swin's layers go in a distilled CAT, before any correction."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .checkpoint import Tensors, count_indices

HEAD_DIM = 32
BIAS_TABLE = "relative_position_bias_table"


class Slot(NamedTuple):
    """One block of the CAT. The numbers are those of Swin's blocks in the same stage."""

    name: str
    attention: int | None  # CPSA has no counterpart.
    mlp: int | None  # Where Swin has two blocks for a CAB's three, the middle MLP is spare.
    last: int  # The last of Swin's blocks that this CAB stands for.


def slots(stage: int, swin_blocks: int, cabs: int) -> Iterator[Slot]:
    """Swin has two blocks for each CAB, or three, of which the middle one loses its attention."""
    each = swin_blocks // cabs
    for cab in range(cabs):
        name, first, last = f"stages.{stage}.blocks.{cab}", cab * each, (cab + 1) * each - 1
        yield Slot(f"{name}.ipsa1", first, first, last)
        yield Slot(f"{name}.cpsa", None, first + 1 if each == 3 else None, last)
        yield Slot(f"{name}.ipsa2", last, last, last)


def under(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _blocks(swin: Tensors, stage: int) -> list[Tensors]:
    prefix = f"layers.{stage}.blocks."
    return [under(swin, f"{prefix}{index}.") for index in range(count_indices(swin, prefix))]


def at_full_width(swin: Tensors, depths: Sequence[int]) -> Tensors:
    """A spare MLP gets the next one's first layer."""
    placed = {name.replace("layers.", "stages."): tensor for name, tensor in swin.items() if ".blocks." not in name}
    for stage, cabs in enumerate(depths):
        blocks = _blocks(swin, stage)
        for slot in slots(stage, len(blocks), cabs):
            mlp = (slot.last, ("norm2", "mlp.fc1")) if slot.mlp is None else (slot.mlp, ("norm2", "mlp"))
            for index, parts in (mlp, (slot.attention, ("norm1", "attn"))):
                for name, tensor in blocks[index].items() if index is not None else ():
                    if name.startswith(parts):
                        placed[f"{slot.name}.{name.replace(BIAS_TABLE, f'rel_pos.{BIAS_TABLE}')}"] = tensor
    return placed


def head_channels(heads: Tensor) -> Tensor:
    return (heads.long()[:, None] * HEAD_DIM + torch.arange(HEAD_DIM, device=heads.device)).flatten()


def neurons(plan: Tensors, stage: int, slot: Slot) -> list[tuple[int, Tensor]]:
    """At two thirds of the width, three MLPs hold all the neurons of two. The spare takes each one's weakest third."""
    shares = []
    for index in (slot.last - 1, slot.last) if slot.mlp is None else (slot.mlp,):
        strong, weak = (ranked := plan[f"neurons.{stage}.{index}"].long()).tensor_split([len(ranked) * 2 // 3])
        shares.append((index, weak if slot.mlp is None else strong))
    return shares


def narrowed(swin: Tensors, depths: Sequence[int], plan: Tensors) -> Tensors:
    """The matrices alone. The plan gives each stage a basis for its tokens, and each block its heads and neurons."""
    bases = [plan[f"basis.{stage}"].float() for stage in range(len(depths))]
    placed = {"head.fc.weight": (swin["head.fc.weight"] * swin["norm.weight"]) @ bases[-1]}
    for stage, (cabs, basis) in enumerate(zip(depths, bases, strict=True)):
        if merging := under(swin, f"layers.{stage}.downsample."):
            weight = basis.T @ (merging["reduction.weight"] * merging["norm.weight"])
            by_token = weight.unflatten(1, (4, -1)) @ bases[stage - 1]
            placed[f"stages.{stage}.downsample.reduction.weight"] = by_token.flatten(1)
        blocks = _blocks(swin, stage)
        for slot in slots(stage, len(blocks), cabs):
            if slot.attention is not None:
                block, heads = blocks[slot.attention], plan[f"heads.{stage}.{slot.attention}"].long()
                qkv = block["attn.qkv.weight"].unflatten(0, (3, -1))[:, head_channels(heads)].flatten(0, 1)
                placed[f"{slot.name}.attn.qkv.weight"] = (qkv * block["norm1.weight"]) @ basis
                placed[f"{slot.name}.attn.proj.weight"] = basis.T @ block["attn.proj.weight"][:, head_channels(heads)]
                placed[f"{slot.name}.attn.rel_pos.{BIAS_TABLE}"] = block[f"attn.{BIAS_TABLE}"][:, heads]
            shares = [(blocks[index], kept) for index, kept in neurons(plan, stage, slot)]
            first = torch.cat([block["mlp.fc1.weight"][kept] * block["norm2.weight"] for block, kept in shares])
            second = torch.cat([block["mlp.fc2.weight"][:, kept] for block, kept in shares], dim=1)
            placed[f"{slot.name}.mlp.fc1.weight"] = first @ basis
            placed[f"{slot.name}.mlp.fc2.weight"] = basis.T @ second
    return placed


def place(swin: Tensors, depths: Sequence[int], plan: Tensors) -> Tensors:
    return narrowed(swin, depths, plan) if plan else at_full_width(swin, depths)
