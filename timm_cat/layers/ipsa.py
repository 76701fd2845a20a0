"""Inner-patch self-attention."""

from typing import Any

import torch
from einops.layers.torch import Rearrange
from timm.layers import RelPosBias
from torch import Tensor

from .. import kernels
from .attention import GroupedAttention
from .guards import is_stock, register_stock
from .options import MAX_WINDOW, integer, pair
from .shapes import check_tokens, crop_like, pad_to_multiple


class IPSA(GroupedAttention):
    """Multi-head attention among the tokens of each window, with a relative position bias.

    Takes and returns (batch, height, width, dim), at any height and width.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        window_size: int | tuple[int, int] = 7,
        qkv_bias: bool = True,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        use_kernels: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if integer("dim", dim) % integer("num_heads", num_heads):
            raise ValueError(f"num_heads must divide the width, got {num_heads} heads for a width of {dim}")
        super().__init__(dim, num_heads, qkv_bias, attn_drop, proj_drop, use_kernels, device=device, dtype=dtype)
        self.dim = dim
        self.window_size = p, q = pair("window_size", window_size, MAX_WINDOW)
        self.rel_pos = RelPosBias(self.window_size, num_heads, device=device, dtype=dtype)
        self.group = Rearrange("b (h p) (w q) (qkv head d) -> qkv b h w head (p q) d", p=p, q=q, qkv=3, head=num_heads)
        self.ungroup = Rearrange("b h w head (p q) d -> b (h p) (w q) (head d)", p=p, q=q)

    def attend_in_windows(self, qkv: Tensor, bias: Tensor) -> Tensor:
        windows = self.group(qkv)
        q, k, v = windows.flatten(1, 3).unbind(0)
        return self.ungroup(self.attend(q, k, v, bias).reshape_as(windows[0]))

    def forward(self, x: Tensor) -> Tensor:
        x = check_tokens(x, self.dim)
        if not torch.jit.is_scripting():
            if self.use_kernels and self.fused_attn and is_stock(self.qkv, self.attn_drop):
                if kernels.covers(x, self.window_size, self.dim // self.num_heads):
                    return self.proj_drop(self.forward_kernel(x))
        mixed = self.attend_in_windows(self.qkv(pad_to_multiple(x, self.window_size)), self.rel_pos.get_bias())
        return self.proj_drop(self.proj(crop_like(mixed, x)))

    def forward_kernel(self, x: Tensor) -> Tensor:
        return self.proj(kernels.ipsa(self.qkv(x), self.qkv.bias, self.rel_pos.get_bias()[0], self.window_size))


register_stock(IPSA)
