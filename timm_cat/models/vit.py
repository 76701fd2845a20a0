"""The classic Vision Transformer, in the compact form that vit-pytorch made popular, on timm's VisionTransformer."""

from functools import partial
from typing import Any

import torch
from timm.layers import Attention, Mlp
from timm.models import generate_default_cfgs, register_model
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from ..layers.class_token import attend_from_class_token
from ..layers.cpu_path import add_branch
from ..layers.guards import is_stock, is_unwatched, register_stock, runs_eagerly_on_cpu
from ..layers.options import MAX_DEPTH, check_choice, check_rates, integer, mlp_width, pair
from ..layers.patches import PaddedPatchEmbed, patch_grid
from ..layers.positions import resize_sequence, sincos_table
from .build import TakesForeignWeights, create, record_model_args

POOLS = ("token", "avg", "max", "avgmax", "")
MAX_TOKENS = 65536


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
        if is_causal:
            if attn_mask is not None:
                raise ValueError("Pass attn_mask or is_causal, not both")
            attn_mask = x.new_full((x.shape[1], x.shape[1]), float("-inf")).triu(1)
        if not torch.jit.is_scripting():
            if attn_mask is None and runs_eagerly_on_cpu(x):
                x = add_branch(x, self.norm1, self.attn, self.drop_path1)
                return add_branch(x, self.norm2, self.mlp, self.drop_path2)
        x = x + self.drop_path1(self.attn(self.norm1(x), attn_mask=attn_mask))
        return x + self.drop_path2(self.mlp(self.norm2(x)))

    def forward_class_token(self, x: Tensor) -> Tensor:
        """`forward(x)[:, :1]`."""
        x = x[:, :1] + self.drop_path1(attend_from_class_token(self.attn, self.norm1(x)))
        return x + self.drop_path2(self.mlp(self.norm2(x)))


register_stock(ClassicBlock)


class ClassicViT(TakesForeignWeights, VisionTransformer):
    """A ViT with no qkv bias, learned or fixed sin-cos positions, and the final norm before pooling.

    Takes any input size. docs/models.md lists the arguments.
    """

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
            table = torch.empty(1, self.num_prefix_tokens + grid[0] * grid[1], embed_dim, device=device, dtype=dtype)
            self.register_buffer("pos_embed", table, persistent=False)
            record_model_args(self, sincos_grid=grid)
        self.weight_init_mode = ""
        self.init_weights(needs_reset=False)

    def init_weights(self, mode: str = "", needs_reset: bool = True) -> None:
        super().init_weights(mode, needs_reset)
        for parameter in self.parameters(recurse=False):  # The class token and learned positions.
            nn.init.normal_(parameter)
        self.init_non_persistent_buffers()

    def init_non_persistent_buffers(self) -> None:
        for table in self.buffers(recurse=False):
            if not table.is_meta:
                table.copy_(sincos_table(*table.shape[1:]))

    @torch.jit.ignore
    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters(recurse=False)}

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        check_choice("global_pool", global_pool, (*(POOLS if self.has_class_token else POOLS[1:]), None))
        super().reset_classifier(integer("num_classes", num_classes, least=0), global_pool)
        self.head.to(self.patch_embed.proj.weight).train(self.training)
        self.forget_class_names()

    def set_input_size(self, img_size: Any = None, patch_size: Any = None) -> None:
        """Stores learned positions at the new size. A sin-cos table keeps its grid, which the weights rely on."""
        if patch_size is not None and not isinstance(self.patch_embed.pixel_norm, nn.Identity):
            raise ValueError("patch_size cannot change in a model with patch_norm, whose weights are per pixel")
        self.patch_embed.set_input_size(img_size, patch_size)
        for info in self.feature_info:
            info["reduction"] = self.patch_embed.feat_ratio()
        record_model_args(self, img_size=self.patch_embed.img_size, patch_size=self.patch_embed.patch_size)
        if isinstance(self.pos_embed, nn.Parameter) and self.pos_grid != self.patch_embed.grid_size:
            table = resize_sequence(self.pos_embed.detach(), self.pos_grid, *self.patch_embed.grid_size)
            self.pos_embed = nn.Parameter(table, self.pos_embed.requires_grad)
            self.pos_grid = self.patch_embed.grid_size

    def _pos_embed(self, x: Tensor) -> Tensor:
        positions = resize_sequence(self.pos_embed, self.pos_grid, x.shape[1], x.shape[2])
        x = x.flatten(1, 2)
        if self.cls_token is not None:
            x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], dim=1)
        return self.pos_drop(x + positions)

    def _reads_only_class_token(self, x: Tensor) -> bool:
        last: Any = self.blocks[-1]
        return (
            self.global_pool == "token"
            and isinstance(x, Tensor)
            and not self.grad_checkpointing
            and type(self).forward_features is VisionTransformer.forward_features
            and "forward_features" not in self.__dict__
            and is_unwatched(self.blocks)
            and is_stock(last, self.norm)
            and last.attn.fused_attn
            and last.attn.qkv.bias is None
        )

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not torch.jit.is_scripting():
            if self._reads_only_class_token(x):
                *blocks, last = self.blocks
                x = self.patch_drop(self._pos_embed(self.patch_embed(x)))
                for block in blocks:
                    x = block(x)
                return self.forward_head(self.norm(last.forward_class_token(x)))  # type: ignore[operator]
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


def _create_vit(variant: str, pretrained: bool, **kwargs: Any) -> Any:
    return create(ClassicViT, variant, ARCHITECTURES[variant], pretrained, **kwargs)


@register_model
def vit_classic_tiny_patch16_224(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return _create_vit("vit_classic_tiny_patch16_224", pretrained, **kwargs)


@register_model
def vit_classic_small_patch16_224(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return _create_vit("vit_classic_small_patch16_224", pretrained, **kwargs)


@register_model
def vit_classic_base_patch16_224(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return _create_vit("vit_classic_base_patch16_224", pretrained, **kwargs)


@register_model
def vit_classic_tiny_patch4_32(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return _create_vit("vit_classic_tiny_patch4_32", pretrained, **kwargs)


@register_model
def vit_sincos_tiny_patch16_224(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return _create_vit("vit_sincos_tiny_patch16_224", pretrained, **kwargs)


@register_model
def vit_sincos_small_patch16_224(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return _create_vit("vit_sincos_small_patch16_224", pretrained, **kwargs)


@register_model
def vit_sincos_base_patch16_224(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return _create_vit("vit_sincos_base_patch16_224", pretrained, **kwargs)


@register_model
def vit_sincos_tiny_patch4_32(pretrained: bool = False, **kwargs: Any) -> ClassicViT:
    return _create_vit("vit_sincos_tiny_patch4_32", pretrained, **kwargs)
