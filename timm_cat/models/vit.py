"""The classic Vision Transformer, in the compact form that vit-pytorch made popular, on timm's VisionTransformer."""

from functools import partial
from typing import Any

import torch
from timm.layers import Attention, Mlp
from timm.models import generate_default_cfgs, register_model
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from .. import shortcuts
from ..layers.options import MAX_DEPTH, check_choice, check_rates, integer, mlp_width, pair
from ..layers.patches import PaddedPatchEmbed, patch_grid
from ..layers.positions import resize_sequence
from ..loading.build import create
from ..loading.variants import register_variants
from . import fixed_table
from .base import DescribedModel, described

POOLS = ("token", "avg", "max", "avgmax", "")
MAX_TOKENS = 65536


@shortcuts.know_vit_block
class ClassicBlock(Block):
    """timm's block with a free head size and MLP width."""

    def __init__(self, dim: int, num_heads: int, dim_head: int, mlp_dim: int, **kwargs: Any) -> None:
        class SizedAttention(Attention):
            # timm takes a class here, not a partial. The instance is a plain Attention.
            def __new__(cls, *args: Any, **options: Any) -> Any:
                return Attention(*args, attn_head_dim=dim_head, **options)  # type: ignore[misc]

        def sized_mlp(hidden_features: int, **options: Any) -> Mlp:
            return Mlp(hidden_features=mlp_dim, **options)

        kwargs.update(attn_layer=SizedAttention, mlp_layer=sized_mlp)
        super().__init__(dim, num_heads, **kwargs)
        if num_heads == 1 and dim_head == dim:
            self.attn.proj = nn.Identity()
            self.attn.proj_drop = nn.Identity()

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        if not torch.jit.is_scripting():
            same_but_faster = None if attn_mask is not None or is_causal else shortcuts.run_block(self, x)
            if same_but_faster is not None:
                return same_but_faster
        x = x + self.drop_path1(self.ls1(self.attn(self.norm1(x), attn_mask=attn_mask, is_causal=is_causal)))
        return x + self.drop_path2(self.ls2(self.mlp(self.norm2(x))))


class ClassicViT(DescribedModel, VisionTransformer):
    """A ViT with no qkv bias, learned or fixed sin-cos positions, and the final norm before pooling.

    Takes any input size. docs/models.md lists the arguments.
    """

    default_variant = "vit_classic_base_patch16_224"

    @described
    def __init__(
        self,
        img_size: int | tuple[int, int] = 224,
        patch_size: int | tuple[int, int] = 16,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "token",
        embed_dim: int = 768,
        depth: int = 12,
        num_heads: int = 12,
        dim_head: int = 64,
        mlp_dim: int | None = None,
        mlp_ratio: float = 4.0,
        pos_embed: str = "learn",
        sincos_grid: tuple[int, int] | None = None,
        patch_norm: bool = False,
        class_token: bool = True,
        pool_include_prefix: bool = True,
        fc_norm: bool = False,
        drop_rate: float = 0.0,
        pos_drop_rate: float = 0.0,
        patch_drop_rate: float = 0.0,
        proj_drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        act_layer: Any = nn.GELU,
        norm_layer: Any = nn.LayerNorm,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        rates = {
            "drop_rate": drop_rate,
            "pos_drop_rate": pos_drop_rate,
            "patch_drop_rate": patch_drop_rate,
            "proj_drop_rate": proj_drop_rate,
            "attn_drop_rate": attn_drop_rate,
            "drop_path_rate": drop_path_rate,
        }
        check_rates(**rates)
        check_choice("global_pool", global_pool, POOLS if class_token else POOLS[1:])
        check_choice("pos_embed", pos_embed, ("learn", "sincos"))
        if sincos_grid is not None and pos_embed != "sincos":
            raise ValueError("sincos_grid needs pos_embed='sincos'")
        grid = patch_grid(img_size, patch_size) if sincos_grid is None else pair("sincos_grid", sincos_grid)
        integer("The number of patches", grid[0] * grid[1], most=MAX_TOKENS)
        embed_dim = integer("embed_dim", embed_dim)
        mlp_dim = mlp_width(embed_dim, mlp_ratio) if mlp_dim is None else integer("mlp_dim", mlp_dim)
        options: dict[str, Any] = {
            "global_pool": global_pool,
            "pos_embed": "learn" if pos_embed == "learn" else "none",
            "embed_layer": partial(PaddedPatchEmbed, pixel_norm=patch_norm),
            "embed_norm_layer": norm_layer if patch_norm else None,
            "block_fn": partial(ClassicBlock, dim_head=integer("dim_head", dim_head), mlp_dim=mlp_dim),
        }
        super().__init__(
            img_size=img_size,
            patch_size=patch_size,
            in_chans=in_chans,
            num_classes=integer("num_classes", num_classes, least=0),
            embed_dim=embed_dim,
            depth=integer("depth", depth, most=MAX_DEPTH),
            num_heads=integer("num_heads", num_heads),
            qkv_bias=False,
            class_token=class_token,
            pool_include_prefix=pool_include_prefix,
            fc_norm=fc_norm,
            dynamic_img_size=True,
            act_layer=act_layer,
            norm_layer=norm_layer,
            weight_init="skip",
            device=device,
            dtype=dtype,
            **options,
            **rates,  # type: ignore[arg-type]
        )
        self.pos_grid = grid
        if pos_embed == "sincos":
            del self.pos_embed
            self.pos_embed: Any = self.patch_embed.proj.weight.new_empty(
                1, self.num_prefix_tokens + grid[0] * grid[1], embed_dim
            )
            self.register_state_dict_post_hook(fixed_table.save)
            self.register_load_state_dict_pre_hook(fixed_table.load)
            self.record_args(sincos_grid=grid)
        self.weight_init_mode = ""
        self.init_weights(needs_reset=False)

    def init_weights(self, mode: str = "", needs_reset: bool = True) -> None:
        super().init_weights(mode, needs_reset)
        for parameter in self.parameters(recurse=False):  # The class token and learned positions.
            nn.init.normal_(parameter)
        self.init_non_persistent_buffers()

    def init_non_persistent_buffers(self) -> None:
        if not isinstance(self.pos_embed, nn.Parameter):
            self.pos_embed = fixed_table.by_formula(self.pos_embed.shape, self.patch_embed.proj.weight)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if not isinstance(self.pos_embed, nn.Parameter):
            self.pos_embed = fixed_table.placed(self.pos_embed, self.patch_embed.proj.weight)
        return self

    @torch.jit.ignore
    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters(recurse=False)}

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        check_choice("global_pool", global_pool, (*(POOLS if self.has_class_token else POOLS[1:]), None))
        super().reset_classifier(integer("num_classes", num_classes, least=0), global_pool)
        self.head.to(self.patch_embed.proj.weight).train(self.training)
        self.forget_classes()

    def set_input_size(self, img_size: Any = None, patch_size: Any = None) -> None:
        """Stores learned positions at the new size. A sin-cos table keeps its grid, which the weights rely on."""
        if patch_size is not None and not isinstance(self.patch_embed.pixel_norm, nn.Identity):
            raise ValueError("patch_size cannot change in a model with patch_norm, whose weights are per pixel")
        self.patch_embed.set_input_size(img_size, patch_size)
        for info in self.feature_info:
            info["reduction"] = self.patch_embed.feat_ratio()
        self.record_args(img_size=self.patch_embed.img_size, patch_size=self.patch_embed.patch_size)
        if isinstance(self.pos_embed, nn.Parameter) and self.pos_grid != self.patch_embed.grid_size:
            table = resize_sequence(self.pos_embed.detach(), self.pos_grid, *self.patch_embed.grid_size)
            self.pos_embed = nn.Parameter(table, self.pos_embed.requires_grad)
            self.pos_grid = self.patch_embed.grid_size

    def _pos_embed(self, x: Tensor) -> Tensor:
        table = self.pos_embed
        if not torch.jit.is_scripting():
            table = fixed_table.current(self, x)
        positions = resize_sequence(table, self.pos_grid, x.shape[1], x.shape[2])
        x = x.flatten(1, 2)
        if self.cls_token is not None:
            x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], dim=1)
        return self.pos_drop(x + positions)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not torch.jit.is_scripting():
            class_token = shortcuts.run_for_class_token(self, x)
            if class_token is not None:
                return self.forward_head(class_token)
        return self.forward_head(self.forward_features(x))


def _cfg(**cfg: Any) -> dict[str, Any]:
    return {"pool_size": None, "first_conv": "patch_embed.proj", "classifier": "head", **cfg}


def _folded_cfg(source: str) -> dict[str, Any]:
    return _cfg(
        hf_hub_id=f"timm/{source}",
        crop_pct=0.9,
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
        license="apache-2.0",
        origin_url="https://github.com/google-research/vision_transformer",
        description=f"The ImageNet-1k weights of timm's {source}, with the qkv bias folded away.",
    )


default_cfgs = generate_default_cfgs(
    {
        "vit_classic_tiny_patch16_224.augreg_in21k_ft_in1k": _folded_cfg("vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
        "vit_classic_small_patch16_224.augreg_in21k_ft_in1k": _folded_cfg("vit_small_patch16_224.augreg_in21k_ft_in1k"),
        "vit_classic_base_patch16_224.augreg2_in21k_ft_in1k": _folded_cfg("vit_base_patch16_224.augreg2_in21k_ft_in1k"),
        "vit_classic_tiny_patch4_32.untrained": _cfg(input_size=(3, 32, 32), crop_pct=1.0),
        "vit_sincos_tiny_patch16_224.untrained": _cfg(),
        "vit_sincos_small_patch16_224.untrained": _cfg(),
        "vit_sincos_base_patch16_224.untrained": _cfg(),
        "vit_sincos_tiny_patch4_32.untrained": _cfg(input_size=(3, 32, 32), crop_pct=1.0),
    }
)

ARCHITECTURES: dict[str, dict[str, Any]] = {
    f"vit_{family}_{size}_patch{patch}_{side}": {
        "img_size": side,
        "patch_size": patch,
        "embed_dim": 64 * heads,
        "depth": 12,
        "num_heads": heads,
        "pos_embed": positions,
    }
    for family, positions in (("classic", "learn"), ("sincos", "sincos"))
    for size, heads, patch, side in (
        ("tiny", 3, 16, 224),
        ("small", 6, 16, 224),
        ("base", 12, 16, 224),
        ("tiny", 3, 4, 32),
    )
}
register_variants(ClassicViT, ARCHITECTURES)


@register_model
def vit_classic_tiny_patch16_224(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return create("vit_classic_tiny_patch16_224", pretrained, **kwargs)


@register_model
def vit_classic_small_patch16_224(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return create("vit_classic_small_patch16_224", pretrained, **kwargs)


@register_model
def vit_classic_base_patch16_224(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return create("vit_classic_base_patch16_224", pretrained, **kwargs)


@register_model
def vit_classic_tiny_patch4_32(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return create("vit_classic_tiny_patch4_32", pretrained, **kwargs)


@register_model
def vit_sincos_tiny_patch16_224(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return create("vit_sincos_tiny_patch16_224", pretrained, **kwargs)


@register_model
def vit_sincos_small_patch16_224(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return create("vit_sincos_small_patch16_224", pretrained, **kwargs)


@register_model
def vit_sincos_base_patch16_224(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return create("vit_sincos_base_patch16_224", pretrained, **kwargs)


@register_model
def vit_sincos_tiny_patch4_32(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return create("vit_sincos_tiny_patch4_32", pretrained, **kwargs)
