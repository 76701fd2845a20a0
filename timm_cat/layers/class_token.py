"""A ViT's last block, for when only the class token is read from it."""

from typing import Any

import torch
from torch import Tensor


def attend_from_class_token(attn: Any, x: Tensor) -> Tensor:
    """`attn(x)[:, :1]` for timm's `Attention` without a qkv bias.

    With one query, the key and value projections move to the query's side, so no other token is projected at all.
    """
    wq, wk, wv = attn.qkv.weight.unflatten(0, (3, attn.num_heads, attn.head_dim)).unbind(0)
    queries = (x[:, 0] @ wq.transpose(1, 2) * attn.scale) @ wk  # (heads, batch, dim)
    weights = torch.softmax(queries.transpose(0, 1) @ x.transpose(1, 2), dim=-1)
    mixed = (weights @ x).transpose(0, 1) @ wv.transpose(1, 2)
    return attn.proj(mixed.transpose(0, 1).flatten(1).unsqueeze(1))
