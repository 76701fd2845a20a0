"""A trained student as a correction, in the format of `timm_cat.weights.correction`."""

import torch
from torch import Tensor

from timm_cat.weights.checkpoint import Tensors


def is_large_matrix(name: str) -> bool:
    layers = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2", "downsample.reduction", "head.fc")
    return name.endswith(tuple(f"{layer}.weight" for layer in layers)) and ".cpsa.attn." not in name


def _factors(change: Tensor) -> tuple[Tensor, Tensor]:
    """(rank, outputs) and (rank, inputs), without what is too small for 8 bits to tell."""
    left, sizes, right = torch.linalg.svd(change, full_matrices=False)
    rank = int((sizes > 1e-3 * sizes[0]).sum().clamp(min=1))
    return (left[:, :rank] * sizes[:rank]).T, right[:rank]


def _in_8_bits(key: str, matrix: Tensor) -> Tensors:
    steps = matrix.abs().amax(1).clamp(min=1e-12) / 127
    return {key: (matrix / steps[:, None]).round().to(torch.int8), f"{key}/steps": steps}


def _in_4_bits(key: str, matrix: Tensor) -> Tensors:
    def levels(steps: Tensor) -> Tensor:
        return (matrix / steps[:, None] + 7.5).round().clamp(0, 15)

    # Clipping a row's few largest values buys finer steps for the rest.
    choices = torch.linspace(0.4, 1, 13)[:, None] * matrix.abs().amax(1).clamp(min=1e-12) / 7.5
    errors = torch.stack([((levels(steps) - 7.5) * steps[:, None] - matrix).norm(dim=1) for steps in choices])
    steps = choices.gather(0, errors.argmin(0)[None])[0]
    high, low = levels(steps).to(torch.uint8).chunk(2, dim=1)
    return {key: high << 4 | low, f"{key}/steps": steps}


def pack(trained: Tensors, placed: Tensors, plan: Tensors, is_low_rank: bool) -> Tensors:
    """Unless they are of low rank, the large matrices' changes are kept whole, in 4 bits."""
    correction = {f"plan/{name}": tensor for name, tensor in plan.items()}
    for name, weight in trained.items():
        start = placed.get(name, torch.zeros_like(weight))
        if (name in placed or name == "pos_embed.table") and torch.equal(weight, start):
            continue
        if not is_large_matrix(name):
            correction[f"{name}/whole"] = (weight - start).half()
        elif is_low_rank:
            up, down = _factors(weight - start)
            correction |= _in_8_bits(f"{name}/up", up) | _in_8_bits(f"{name}/down", down)
        else:
            gain = (weight * start).sum(0) / start.square().sum(0).clamp(min=1e-12)
            correction |= {f"{name}/gain": gain} | _in_4_bits(f"{name}/whole", weight - start * gain)
    return {key: tensor.contiguous() for key, tensor in correction.items()}
