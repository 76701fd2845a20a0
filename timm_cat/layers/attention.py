"""The attention that IPSA and CPSA share. They differ in how they group the tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import use_fused_attn
from torch import Tensor, nn

from .options import check_rates


def attend_aligned(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float, max_batch: int = 65535
) -> Tensor:
    """Fused attention within the limits of PyTorch's CUDA kernels.

    They take head sizes and bias rows in multiples of 8, and at most 65,535 along the batch.
    """
    head_dim = q.shape[-1]
    if head_dim % 8:
        padding = [0, 8 - head_dim % 8]
        q, k, v = F.pad(q, padding), F.pad(k, padding), F.pad(v, padding)
    if bias is not None:
        keys = bias.shape[-1]
        bias = F.pad(bias.to(q.dtype), [0, (8 - keys % 8) % 8])[..., :keys]
    if q.shape[0] <= max_batch:
        return F.scaled_dot_product_attention(q, k, v, bias, dropout, scale=scale)[..., :head_dim]
    qs, ks, vs = q.split(max_batch), k.split(max_batch), v.split(max_batch)
    parts = [F.scaled_dot_product_attention(qs[i], ks[i], vs[i], bias, dropout, scale=scale) for i in range(len(qs))]
    return torch.cat(parts)[..., :head_dim]


@torch.fx.wrap  # timm's register_notrace_function reaches only the files that hold a `forward`.
def attend_fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float = 0.0) -> Tensor:
    """Attention over (batch, heads, tokens, features)."""
    if not torch.jit.is_tracing() and q.shape[0] == 0:
        # The fused operator leaves the bias out of the graph here, and DDP would wait for its gradient.
        return v if bias is None else v + bias.sum().to(v.dtype)
    if q.is_cuda:
        return attend_aligned(q, k, v, bias, scale, dropout)
    return F.scaled_dot_product_attention(q, k, v, bias, dropout, scale=scale)


class GroupedAttention(nn.Module):
    fused_attn: torch.jit.Final[bool]

    def __init__(
        self, dim: int, num_heads: int, qkv_bias: bool, attn_drop: float, proj_drop: float, use_kernels: bool, **dd: Any
    ) -> None:
        super().__init__()
        check_rates(attn_drop=attn_drop, proj_drop=proj_drop)
        self.num_heads = num_heads
        self.scale = (dim // num_heads) ** -0.5
        self.fused_attn = use_fused_attn()
        self.use_kernels = use_kernels
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias, **dd)
        self.attn_drop = nn.Dropout(attn_drop)
        self.proj = nn.Linear(dim, dim, **dd)
        self.proj_drop = nn.Dropout(proj_drop)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        fused = self.fused_attn
        if not torch.jit.is_scripting():
            # Under torch.func the fused operator cannot see that the bias needs a gradient, and fails.
            fused = fused and not torch._C._are_functorch_transforms_active()
        if fused:
            return attend_fused(q, k, v, bias, self.scale, self.attn_drop.p if self.attn_drop.training else 0.0)
        scores = (q * self.scale) @ k.transpose(-2, -1)
        if bias is not None:
            scores = scores + bias
        return self.attn_drop(scores.softmax(dim=-1)) @ v
