"""Cross-patch self-attention."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops.layers.torch import Rearrange
from torch import Tensor

from .. import kernels
from .attention import GroupedAttention
from .guards import is_stock, register_stock
from .options import MAX_WINDOW, pair
from .shapes import check_tokens, crop_like, pad_to_multiple, surely


class Folded(NamedTuple):
    """CPSA's four projections as two. The tokens themselves then serve as keys and values."""

    query_weight: Tensor
    query_bias: Tensor
    out_weight: Tensor
    out_bias: Tensor


class CPSA(GroupedAttention):
    """Single-head attention among the windows of a map, for each channel by itself.

    A window's values in one channel are its feature vector, so the weights do not depend on the channel count.
    Takes and returns (batch, height, width, channels), at any size.
    """

    def __init__(
        self,
        window_size: int | tuple[int, int] = 7,
        qkv_bias: bool = True,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        use_kernels: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        p, q = pair("window_size", window_size, MAX_WINDOW)
        super().__init__(p * q, 1, qkv_bias, attn_drop, proj_drop, use_kernels, device=device, dtype=dtype)
        self.window_size = p, q
        self.group = Rearrange("b (h p) (w q) c -> b h w c (p q)", p=p, q=q)
        self.ungroup = Rearrange("b h w c (p q) -> b (h p) (w q) c", p=p, q=q)

    def attend_across_windows(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The channels take the place of heads.
        mixed = self.attend(
            q.flatten(1, 2).transpose(1, 2), k.flatten(1, 2).transpose(1, 2), v.flatten(1, 2).transpose(1, 2)
        )
        return mixed.transpose(1, 2).reshape_as(v)

    def forward(self, x: Tensor) -> Tensor:
        x = check_tokens(x, None)
        if not torch.jit.is_scripting():
            if self.fused_attn and isinstance(x, Tensor) and is_stock(self.qkv, self.attn_drop, self.proj):
                return self.proj_drop(self._forward_folded(x))
        q, k, v = self.qkv(self.group(pad_to_multiple(x, self.window_size))).chunk(3, dim=-1)
        mixed = self.proj(self.attend_across_windows(q, k, v))
        return self.proj_drop(crop_like(self.ungroup(mixed), x))

    def fold(self) -> Folded:
        """The key bias shifts a whole row of scores, which softmax ignores. The value bias joins the output's."""
        wq, wk, wv = self.qkv.weight.chunk(3)
        bq, _, bv = (self.qkv.weight.new_zeros(3 * len(wq)) if self.qkv.bias is None else self.qkv.bias).chunk(3)
        return Folded(wk.T @ wq, bq @ wk, self.proj.weight @ wv, F.linear(bv, self.proj.weight, self.proj.bias))

    def mix_folded(self, windows: Tensor, query_weight: Tensor, query_bias: Tensor) -> Tensor:
        if surely(windows.shape[1] * windows.shape[2] == 1):
            return windows  # A lone window attends to itself with weight 1.
        queries = F.linear(windows, query_weight, query_bias)
        windows = windows.to(queries.dtype)
        return self.attend_across_windows(queries, windows, windows)

    def forward_kernel(self, x: Tensor) -> Tensor:
        return kernels.cpsa(x, self.fold(), self.window_size)

    def _forward_folded(self, x: Tensor) -> Tensor:
        if self.use_kernels and kernels.covers(x, self.window_size):
            return self.forward_kernel(x)
        folded = self.fold()
        windows = self.group(pad_to_multiple(x, self.window_size))
        mixed = self.mix_folded(windows, folded.query_weight, folded.query_bias)
        return crop_like(self.ungroup(F.linear(mixed, folded.out_weight, folded.out_bias)), x)


register_stock(CPSA)
