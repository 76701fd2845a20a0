"""Tells a student's third stage where each token is.

Swin's shifted windows show it which window edges are the image's. To a CAT they all look alike, unless the position
table says. Anything in that table disturbs the first two stages, so they are made to pass a code on without reading it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .plan import choose_basis, readers_of
from .survey import Place

_SIDE, _WINDOW = 14, 7  # Of the third stage at 224 px.
_STRENGTH = 0.25  # Well above int8's rounding, and too little to move a norm.
_CODE_SIZE = 8
_RIDGE = 0.01


def position_code() -> Tensor:
    """(14, 14, 8), at unit variance: the edges, the half and the distance from the centre, along each axis."""
    index, edge = torch.arange(_SIDE), torch.eye(_SIDE)
    marks = [edge[0] - edge[_WINDOW], edge[-1] - edge[_WINDOW - 1], index >= _WINDOW, (index - (_SIDE - 1) / 2).abs()]
    axis = torch.stack([mark.float() for mark in marks], dim=1)
    axis = torch.linalg.qr(axis - axis.mean(0))[0] * _SIDE**0.5
    return torch.cat([axis[:, None].expand(-1, _SIDE, -1), axis[None].expand(_SIDE, -1, -1)], dim=2)


def _least_used(readers: list[Place], width: int) -> Tensor:
    """(width, 8). The channels' mean is not among them, as the norms remove it."""
    kept = choose_basis(readers, width - _CODE_SIZE)
    return torch.linalg.eigh(kept @ kept.T + 1 / width)[1][:, :_CODE_SIZE]


def _unmixing(moment: Tensor, directions: Tensor) -> Tensor:
    """Rows that each give 1 for their own direction, 0 for the others, and as little as may be for usual inputs."""
    rows = torch.linalg.solve(moment + _RIDGE * moment.diagonal().diag(), directions).T
    return torch.linalg.solve(rows @ directions, rows)


def _stop_reading(norm: nn.LayerNorm, layer: nn.Linear, place: Place, directions: Tensor) -> None:
    """With the least change to the layer's outputs."""
    inputs, unread = place.rows * norm.weight + norm.bias, directions * norm.weight[:, None]
    layer.weight.sub_(layer.weight @ unread @ _unmixing(inputs.T @ inputs / len(inputs), unread))


def _stop_writing(layer: nn.Linear, carrier: Tensor, probe: Tensor) -> None:
    """The outputs change only along the carrier, which nothing reads, until the probe finds nothing in them."""
    for tensor in layer.parameters():
        tensor.sub_(carrier @ (probe @ tensor))


def _probe_past_stem(stem_output: Place, carrier: Tensor) -> Tensor:
    """Finds the code, and little of what the stem writes. The least change to the stem itself costs much accuracy."""
    rows = stem_output.rows
    return _unmixing(rows.T @ rows / len(rows) + 1, carrier)  # The 1 keeps it off the channels' mean, as norms are.


def _code_reader(norm: nn.LayerNorm, probe: Tensor) -> Tensor:
    """(8, inputs): the mean code of four merged tokens, from the norm's output."""
    return probe.repeat(1, 4) / norm.weight / 4


@torch.no_grad()
def carry_code(swin: Any, places: dict[str, Place]) -> tuple[Tensor, Tensor]:
    """Changes the Swin. Returns the position table, and the rows that read the code in the merge before stage 3.

    A stage's carrier is the directions in which its tokens hold the code, and its probe the rows that read it there.
    """
    widths = (swin.embed_dim, 2 * swin.embed_dim)
    carriers = [_least_used(readers_of(swin, places, stage), width) for stage, width in enumerate(widths)]
    probes = [_probe_past_stem(places["layers.0.blocks.0.norm1"], carriers[0]), carriers[1].T]
    for stage, (carrier, probe) in enumerate(zip(carriers, probes, strict=True)):
        for index, block in enumerate(swin.layers[stage].blocks):
            prefix = f"layers.{stage}.blocks.{index}"
            _stop_reading(block.norm1, block.attn.qkv, places[f"{prefix}.norm1"], carrier)
            _stop_reading(block.norm2, block.mlp.fc1, places[f"{prefix}.norm2"], carrier)
            _stop_writing(block.attn.proj, carrier, probe)
            _stop_writing(block.mlp.fc2, carrier, probe)
        merge, place = swin.layers[stage + 1].downsample, places[f"layers.{stage + 1}.downsample.norm"]
        _stop_reading(merge.norm, merge.reduction, place, torch.block_diag(*4 * [carrier]))
        # The code has to arrive with no offset, as a merge has no bias to take one away.
        offset = carrier @ _code_reader(merge.norm, probe) @ merge.norm.bias
        merge.norm.bias.sub_(offset.repeat(4) * merge.norm.weight)

    first, second = swin.layers[1].downsample, swin.layers[2].downsample
    _stop_writing(first.reduction, carriers[1], probes[1])
    first.reduction.weight.add_(carriers[1] @ _code_reader(first.norm, probes[0]))
    code = position_code().to(carriers[0]).repeat_interleave(4, dim=0).repeat_interleave(4, dim=1)
    return _STRENGTH * code[None] @ carriers[0].T, _code_reader(second.norm, probes[1])
