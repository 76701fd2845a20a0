"""Cross-patch self-attention."""

from typing import Any

import torch
from torch import Tensor, nn

from .attention import GroupedAttention
from .options import MAX_WINDOW, pair
from .shapes import check_tokens, crop_like, pad_to_multiple
from .tracing import Rearrange
from .windows import resize_cpsa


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
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.window_size = p, q = pair("window_size", window_size, MAX_WINDOW)
        super().__init__(p * q, 1, qkv_bias, attn_drop, proj_drop, device=device, dtype=dtype)
        self.set_window_size(window_size)

    def set_window_size(self, window_size: int | tuple[int, int]) -> None:
        p, q = pair("window_size", window_size, MAX_WINDOW)
        if (p, q) != self.window_size:
            for name, tensor in resize_cpsa(self.state_dict(), self.window_size, (p, q)).items():
                layer, kind = name.split(".")
                setattr(getattr(self, layer), kind, nn.Parameter(tensor, self.get_parameter(name).requires_grad))
            for linear in (self.qkv, self.proj):
                linear.out_features, linear.in_features = linear.weight.shape
            self.window_size, self.scale = (p, q), (p * q) ** -0.5
        self.group = Rearrange("b (h p) (w q) c -> b h w c (p q)", p=p, q=q)
        self.ungroup = Rearrange("b h w c (p q) -> b (h p) (w q) c", p=p, q=q)

    def forward(self, x: Tensor) -> Tensor:
        windows = self.group(pad_to_multiple(check_tokens(x, None), self.window_size))
        # To (batch, channels, windows, features): the channels take the place of heads.
        q, k, v = self.qkv(windows).flatten(1, 2).transpose(1, 2).chunk(3, dim=-1)
        mixed = self.proj(self.attend(q, k, v).transpose(1, 2)).reshape_as(windows)
        return self.proj_drop(crop_like(self.ungroup(mixed), x))
