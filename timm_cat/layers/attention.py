"""The attention that IPSA and CPSA share. They differ in how they group the tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import use_fused_attn
from torch import Tensor, nn

from .options import check_rates
from .shapes import surely
from .tracing import fx_leaf

# Fused attention works in tiles of up to this many tokens. Flash attention's backward pass would pad fewer to that.
FEW_TOKENS = 128


@fx_leaf
def attend_lean(q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float = 0.0, few: int = FEW_TOKENS) -> Tensor:
    """Attention over (batch, heads, tokens, features) that never holds a large matrix of scores."""
    if not surely(k.shape[2] <= few):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, scale=scale)
    return F.dropout(((q * scale) @ k.transpose(-2, -1)).softmax(dim=-1), dropout) @ v


class GroupedAttention(nn.Module):
    fused_attn: torch.jit.Final[bool]

    def __init__(self, dim: int, num_heads: int, qkv_bias: bool, attn_drop: float, proj_drop: float, **dd: Any) -> None:
        super().__init__()
        check_rates(attn_drop=attn_drop, proj_drop=proj_drop)
        self.num_heads = num_heads
        self.scale = (dim // num_heads) ** -0.5
        self.fused_attn = use_fused_attn()  # As in timm: without it, the weights always pass through `attn_drop`.
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias, **dd)
        self.attn_drop = nn.Dropout(attn_drop)
        self.proj = nn.Linear(dim, dim, **dd)
        self.proj_drop = nn.Dropout(proj_drop)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.fused_attn and bias is None:
            return attend_lean(q, k, v, self.scale, self.attn_drop.p if self.attn_drop.training else 0.0)
        scores = (q * self.scale) @ k.transpose(-2, -1)
        if bias is not None:
            scores = scores + bias
        return self.attn_drop(scores.softmax(dim=-1)) @ v
