"""timm's patch embedding and patch merging, at any input size."""

from collections.abc import Callable
from typing import Any

import torch
from timm.layers import PatchEmbed
from timm.models.swin_transformer import PatchMerging as SwinPatchMerging
from torch import Tensor, nn

from .options import MAX_CHANNELS, integer, pair
from .shapes import ceil_div, check_images, pad_to_multiple
from .tracing import Rearrange


def patch_grid(img_size: Any, patch_size: Any) -> tuple[int, int]:
    (height, width), (p, q) = pair("img_size", img_size), pair("patch_size", patch_size)
    return ceil_div(height, p), ceil_div(width, q)


class PatchPixelNorm(nn.LayerNorm):
    """LayerNorm over the pixels of each patch, in (row, column, channel) order, from image to image."""

    def __init__(self, patch_size: tuple[int, int], in_chans: int, **dd: Any) -> None:
        p, q = patch_size
        super().__init__(p * q * in_chans, **dd)
        self.group = Rearrange("b c (h p) (w q) -> b h w (p q c)", p=p, q=q)
        self.ungroup = Rearrange("b h w (p q c) -> b c (h p) (w q)", p=p, q=q)

    def forward(self, x: Tensor) -> Tensor:
        return self.ungroup(torch.layer_norm(self.group(x), self.normalized_shape, self.weight, self.bias, self.eps))


class PaddedPatchEmbed(PatchEmbed):
    """NCHW images to NHWC tokens, zero-padded to whole patches."""

    def __init__(
        self,
        img_size: Any,
        patch_size: Any,
        in_chans: int,
        embed_dim: int,
        norm_layer: Callable[..., nn.Module] | None = None,
        pixel_norm: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        dd: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_chans = integer("in_chans", in_chans, most=MAX_CHANNELS)
        patch_size = pair("patch_size", patch_size)
        options.update(strict_img_size=False, dynamic_img_pad=True, output_fmt="NHWC")
        super().__init__(img_size, patch_size, in_chans, embed_dim, norm_layer, **options, **dd)
        self.pixel_norm = PatchPixelNorm(patch_size, in_chans, **dd) if pixel_norm else nn.Identity()

    def _init_img_size(self, img_size: Any) -> tuple[tuple[int, int], tuple[int, int], int]:
        grid = patch_grid(img_size, self.patch_size)
        return pair("img_size", img_size), grid, grid[0] * grid[1]

    def forward(self, x: Tensor) -> Tensor:
        x = pad_to_multiple(check_images(x, self.in_chans), self.patch_size, channels_last=False)
        # With channels last, the convolution writes tokens in the layout that the blocks read.
        x = self.pixel_norm(x).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        return self.norm(self.proj(x).permute(0, 2, 3, 1))


class PatchMerging(SwinPatchMerging):
    def __init__(self, dim: int, norm_layer: Any, **dd: Any) -> None:
        super().__init__(dim, norm_layer=norm_layer, **dd)
        self.group = Rearrange("b (h p) (w q) c -> b h w (q p c)", p=2, q=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.reduction(self.norm(self.group(pad_to_multiple(x, (2, 2)))))
