"""The classic ViT from a timm ViT with a qkv bias."""

import torch

from .checkpoint import Tensors, count_indices


def matches(tensors: Tensors) -> bool:
    return "blocks.0.attn.qkv.bias" in tensors and "patch_embed.proj.weight" in tensors


def convert(tensors: Tensors) -> Tensors:
    """Folds the bias away exactly: a normalised token sums to zero, so adding one to it gives a constant to project."""
    converted = dict(tensors)
    for block in (f"blocks.{i}." for i in range(count_indices(tensors, "blocks."))):
        weight, bias = tensors[block + "attn.qkv.weight"].double(), converted.pop(block + "attn.qkv.bias").double()
        gain, shift = tensors[block + "norm1.weight"].double(), tensors[block + "norm1.bias"].double()
        scaled, constant = weight * gain, weight @ shift + bias
        folded = scaled - scaled.mean(dim=1, keepdim=True) + constant[:, None] / len(gain)
        converted[block + "attn.qkv.weight"] = folded
        converted[block + "norm1.weight"] = converted[block + "norm1.bias"] = torch.ones_like(gain)
    return converted
