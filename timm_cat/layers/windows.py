"""Trained weights for a window of another size."""

import math
import warnings

import torch
import torch.nn.functional as F
from timm.layers import resize_rel_pos_bias_table
from torch import Tensor

Window = tuple[int, int]


def resize_bias_table(table: Tensor, old: Window, new: Window) -> Tensor:
    """IPSA's (offsets, heads) table, resized as timm resizes Swin's: near offsets keep their bias."""
    grid = table.detach().cpu().T.unflatten(1, (2 * old[0] - 1, 2 * old[1] - 1))
    grid = grid.expand(-1, max(grid.shape[1], 3), max(grid.shape[2], 3))  # timm needs more than one offset.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # torch's, about how timm indexes.
        resized = resize_rel_pos_bias_table(grid, new, (len(grid), 2 * new[0] - 1, 2 * new[1] - 1))
    return resized.flatten(1).T.contiguous().to(table.device)


def resize_cpsa(state: dict[str, Tensor], old: Window, new: Window) -> dict[str, Tensor]:
    """Weights that give on an enlarged window the enlarged result of the old ones. A smaller window comes close."""
    cells = torch.eye(math.prod(old), dtype=torch.float64, device="cpu").view(1, -1, *old)
    enlarge = F.interpolate(cells, new, mode="bicubic", antialias=True)[0].flatten(1).T
    reduce = torch.linalg.pinv(enlarge)
    # Queries, keys and values move by the nearest map that keeps their inner products.
    left, _, right = torch.linalg.svd(enlarge, full_matrices=False)
    embed = left @ right
    gain = (math.prod(new) / math.prod(old)) ** 0.5  # Makes up for the new scale.
    embed_qkv = torch.block_diag(gain * embed, embed, embed)
    maps = {"qkv": (embed_qkv, reduce), "proj": (enlarge, embed.T)}
    resized = {}
    for name, tensor in state.items():
        layer, kind = name.split(".")
        after, before = maps[layer]
        exact = after @ tensor.detach().cpu().double()
        resized[name] = (exact @ before if kind == "weight" else exact).to(tensor.dtype).to(tensor.device)
    return resized
