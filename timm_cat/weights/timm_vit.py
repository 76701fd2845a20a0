"""The classic ViT from a timm ViT with a qkv bias."""

from typing import Any

import torch

from .checkpoint import Checkpoint, Tensors, count_indices


def matches(tensors: Tensors) -> bool:
    return "blocks.0.attn.qkv.bias" in tensors and "patch_embed.proj.weight" in tensors


def convert(checkpoint: Checkpoint, args: dict[str, Any]) -> Tensors:
    """Folds the bias away exactly: a normalised token sums to zero, so adding one to it gives a constant to project."""
    converted = dict(checkpoint.tensors)
    for block in (f"blocks.{i}." for i in range(count_indices(converted, "blocks."))):
        dtype = torch.promote_types(converted[block + "attn.qkv.weight"].dtype, torch.float32)
        names = ("attn.qkv.weight", "attn.qkv.bias", "norm1.weight", "norm1.bias")
        weight, bias, gain, shift = (converted.pop(block + name).cpu().double() for name in names)
        scaled, constant = weight * gain, weight @ shift + bias
        folded = scaled - scaled.mean(dim=1, keepdim=True) + constant[:, None] / len(gain)
        converted[block + "attn.qkv.weight"] = folded.to(dtype)
        converted[block + "norm1.weight"] = converted[block + "norm1.bias"] = torch.ones_like(gain, dtype=dtype)
    return converted
