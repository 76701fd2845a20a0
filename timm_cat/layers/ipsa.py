"""Inner-patch self-attention."""

from typing import Any

import torch
from torch import Tensor

from .attention import GroupedAttention
from .options import MAX_WINDOW, integer, pair
from .positions import RelativeBias
from .shapes import check_tokens, crop_like, pad_to_multiple
from .tracing import Rearrange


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
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if integer("dim", dim) % integer("num_heads", num_heads):
            raise ValueError(f"num_heads must divide the width, got {num_heads} heads for a width of {dim}")
        super().__init__(dim, num_heads, qkv_bias, attn_drop, proj_drop, device=device, dtype=dtype)
        self.dim = dim
        self.rel_pos = RelativeBias(pair("window_size", window_size, MAX_WINDOW), num_heads, device=device, dtype=dtype)
        self.set_window_size(window_size)

    def set_window_size(self, window_size: int | tuple[int, int]) -> None:
        self.window_size = p, q = pair("window_size", window_size, MAX_WINDOW)
        self.rel_pos.set_window_size(self.window_size)
        self.group = Rearrange(
            "b (h p) (w q) (qkv head d) -> qkv b h w head (p q) d", p=p, q=q, qkv=3, head=self.num_heads
        )
        self.ungroup = Rearrange("b h w head (p q) d -> b (h p) (w q) (head d)", p=p, q=q)

    def forward(self, x: Tensor) -> Tensor:
        windows = self.group(self.qkv(pad_to_multiple(check_tokens(x, self.dim), self.window_size)))
        q, k, v = windows.flatten(1, 3).unbind(0)
        mixed = self.attend(q, k, v, self.rel_pos.get_bias()).reshape_as(windows[0])
        return self.proj_drop(self.proj(crop_like(self.ungroup(mixed), x)))
