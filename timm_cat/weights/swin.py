"""CAT from timm's Swin: without its CPSA blocks, CAT is Swin without window shifts."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from ..layers.windows import resize_bias_table, resize_cpsa
from .checkpoint import Checkpoint, Tensors, count_indices

PREPROCESSING = {"crop_pct": 0.9}


def matches(tensors: Tensors) -> bool:
    return "layers.0.blocks.0.attn.relative_position_bias_table" in tensors


def _rename(name: str) -> str:
    if found := re.fullmatch(r"layers\.(\d+)\.blocks\.(\d+)\.(.+)", name):
        cab, second = divmod(int(found[2]), 2)
        name = f"layers.{found[1]}.blocks.{cab}.ipsa{second + 1}.{found[3]}"
    return re.sub(r"^layers\.", "stages.", name).replace("attn.relative", "attn.rel_pos.relative")


def _identity_start(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """A block's usual random start, but with its branches' last layers at zero."""
    if name.endswith(("bias", "attn.proj.weight", "fc2.weight")):
        return torch.zeros(shape, device="cpu")
    if ".norm" in name:
        return torch.ones(shape, device="cpu")
    return torch.randn(shape, generator=generator, device="cpu").mul_(0.02)


def convert(checkpoint: Checkpoint, args: dict[str, Any]) -> Tensors:
    return {_rename(name): tensor for name, tensor in checkpoint.tensors.items()}


def _fit_window(converted: Tensors, name: str, like: Tensor) -> None:
    if name.endswith("bias_table") and converted[name].shape[1:] == like.shape[1:]:
        old, new = ((math.isqrt(len(table)) + 1) // 2 for table in (converted[name], like))
        converted[name] = resize_bias_table(converted[name], (old, old), (new, new))
    elif name.endswith("cpsa.attn.qkv.weight") and converted[name].shape != like.shape:
        old, new = (math.isqrt(weight.shape[1]) for weight in (converted[name], like))
        prefix = name.removesuffix("qkv.weight")
        state = {key.removeprefix(prefix): tensor for key, tensor in converted.items() if key.startswith(prefix)}
        converted.update({prefix + key: tensor for key, tensor in resize_cpsa(state, (old, old), (new, new)).items()})


def complete(converted: Tensors, target: Tensors) -> None:
    """Fills `target`'s names and shapes. A tensor missing from a block that Swin does have stays missing."""
    inherited = [count_indices(converted, f"stages.{i}.blocks.") for i in range(count_indices(target, "stages."))]
    generator = torch.Generator().manual_seed(0)
    for name, like in target.items():
        block = re.match(r"stages\.(\d+)\.blocks\.(\d+)\.(\w+)", name)
        if name == "pos_embed.table":
            converted.setdefault(name, torch.zeros(like.shape, device="cpu"))
        elif name in converted:
            _fit_window(converted, name, like)
        elif block and (block[3] == "cpsa" or 0 < inherited[int(block[1])] <= int(block[2])):
            converted[name] = _identity_start(name, like.shape, generator)
