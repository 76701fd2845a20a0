"""CAT: Cross Attention in Vision Transformer (Lin et al., arXiv 2106.05786).

The paper's "patch", a 7×7 group of tokens, is a window here. A patch is the 4×4 pixels behind one token.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from timm.layers import ClassifierHead, DropPath, Mlp, calculate_drop_path_rates, get_act_layer, get_norm_layer
from timm.models import checkpoint_seq, generate_default_cfgs, named_apply, register_model
from timm.models.swin_transformer import feature_take_indices
from timm.models.vision_transformer import init_weights_vit_timm
from torch import Tensor, nn

from .. import shortcuts
from ..layers import CPSA, IPSA
from ..layers.options import MAX_DEPTH, MAX_WINDOW, check_choice, check_rates, integer, mlp_width, spread
from ..layers.patches import PaddedPatchEmbed, PatchMerging
from ..layers.positions import PositionGrid
from ..loading.build import create
from ..loading.variants import register_variants
from ..weights import distilled, official, selection
from .base import DescribedModel, described

POOLS = ("avg", "max", "avgmax", "catavgmax", "")


class Block(nn.Module):
    """Pre-norm attention and MLP, each with a residual connection, on NHWC tokens."""

    def __init__(
        self, attn: nn.Module, mlp: nn.Module, norm: Callable[[], nn.Module], drop_path: float, use_kernels: bool
    ) -> None:
        super().__init__()
        self.use_kernels = use_kernels
        self.norm1 = norm()
        self.attn = attn
        self.drop_path1 = DropPath(drop_path) if drop_path else nn.Identity()
        self.norm2 = norm()
        self.mlp = mlp
        self.drop_path2 = DropPath(drop_path) if drop_path else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            same_but_faster = shortcuts.run_block(self, x)
            if same_but_faster is not None:
                return same_but_faster
        x = x + self.drop_path1(self.attn(self.norm1(x)))
        return x + self.drop_path2(self.mlp(self.norm2(x)))


def cross_attention_block(
    ipsa: Callable[[], IPSA], cpsa: Callable[[], CPSA], mlp: Callable[[], nn.Module], **block_args: Any
) -> nn.Sequential:
    """The paper's CAB: attention within windows, across them, and within them again."""
    attentions = {"ipsa1": ipsa, "cpsa": cpsa, "ipsa2": ipsa}
    return nn.Sequential(OrderedDict((name, Block(attn(), mlp(), **block_args)) for name, attn in attentions.items()))


class Stage(nn.Module):
    """Patch merging, then CABs. Returns NCHW, as a view of its NHWC tokens; the first stage takes the stem's NHWC."""

    def __init__(self, downsample: nn.Module | None, blocks: Sequence[nn.Module], out_norm: nn.Module) -> None:
        super().__init__()
        self.grad_checkpointing = False
        self.downsample = downsample
        self.blocks = nn.Sequential(*blocks)
        self.out_norm = out_norm  # For feature maps only: the next stage does not see it.

    def forward(self, x: Tensor) -> Tensor:
        if self.downsample is not None:
            x = self.downsample(x.permute(0, 2, 3, 1))
        if self.grad_checkpointing and not torch.jit.is_scripting():
            x = checkpoint_seq(self.blocks, x, flatten=True)
        else:
            x = self.blocks(x)
        return x.permute(0, 3, 1, 2)


def _windows(window_size: int | Sequence[int], stages: int) -> list[int]:
    return [integer("window_size", side, most=MAX_WINDOW) for side in spread("window_size", window_size, stages)]


class CAT(DescribedModel):
    """The Cross Attention Transformer, for classification and dense prediction at any input size.

    `img_size` sets only the size at which the position table is stored. docs/models.md lists the arguments.
    """

    default_variant = "cat_small"

    @described
    def __init__(
        self,
        img_size: int | tuple[int, int] = 224,
        patch_size: int = 4,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        embed_dim: int = 96,
        depths: Sequence[int] = (1, 1, 3, 1),
        num_heads: int | Sequence[int] = (3, 6, 12, 24),
        window_size: int | Sequence[int] = 7,
        mlp_ratio: float | Sequence[float] = 4.0,
        qkv_bias: bool = True,
        pos_embed: str = "learn",
        patch_norm: bool = True,
        stage_norms: bool | Sequence[bool] = False,
        drop_rate: float = 0.0,
        pos_drop_rate: float = 0.0,
        proj_drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        cpsa_attn_drop_rate: float | None = None,
        drop_path_rate: float = 0.0,
        act_layer: Any = nn.GELU,
        norm_layer: Any = nn.LayerNorm,
        use_kernels: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dd: dict[str, Any] = {"device": device, "dtype": dtype}
        if not isinstance(depths, Sequence) or not 1 <= len(depths) <= 8:
            raise ValueError(f"depths must list the number of CABs in each of 1 to 8 stages, got {depths!r}")
        depths = [integer("depths", depth) for depth in depths]
        integer("The sum of depths", sum(depths), most=MAX_DEPTH)
        heads = spread("num_heads", num_heads, len(depths))
        windows = _windows(window_size, len(depths))
        mlp_ratios = spread("mlp_ratio", mlp_ratio, len(depths))
        out_norms = spread("stage_norms", stage_norms, len(depths))
        cpsa_attn_drop_rate = attn_drop_rate if cpsa_attn_drop_rate is None else cpsa_attn_drop_rate
        check_choice("global_pool", global_pool, POOLS)
        check_choice("pos_embed", pos_embed, ("learn", "none"))
        check_rates(
            drop_rate=drop_rate,
            pos_drop_rate=pos_drop_rate,
            proj_drop_rate=proj_drop_rate,
            attn_drop_rate=attn_drop_rate,
            cpsa_attn_drop_rate=cpsa_attn_drop_rate,
            drop_path_rate=drop_path_rate,
        )
        act_layer, norm_layer = get_act_layer(act_layer), get_norm_layer(norm_layer)
        self.num_classes = integer("num_classes", num_classes, least=0)
        self.in_chans = in_chans
        self.global_pool = global_pool
        self.embed_dim = integer("embed_dim", embed_dim)
        self.feature_info: list[dict[str, Any]] = []

        patch_size = integer("patch_size", patch_size)
        stem_norm = norm_layer if patch_norm else None
        self.patch_embed = PaddedPatchEmbed(img_size, patch_size, in_chans, embed_dim, stem_norm, **dd)
        grid = self.patch_embed.grid_size
        self.pos_embed = PositionGrid(grid, embed_dim, **dd) if pos_embed == "learn" else nn.Identity()
        self.pos_drop = nn.Dropout(pos_drop_rate)

        stages = []
        attn_args = dict(qkv_bias=qkv_bias, proj_drop=proj_drop_rate, **dd)
        drop_paths: Any = calculate_drop_path_rates(drop_path_rate, depths, stagewise=True)
        for i, rates in enumerate(drop_paths):
            dim = embed_dim * 2**i
            ipsa = partial(IPSA, dim, heads[i], windows[i], attn_drop=attn_drop_rate, **attn_args)
            cpsa = partial(CPSA, windows[i], attn_drop=cpsa_attn_drop_rate, **attn_args)
            mlp = partial(Mlp, dim, mlp_width(dim, mlp_ratios[i]), act_layer=act_layer, drop=proj_drop_rate, **dd)
            norm = partial(norm_layer, dim, **dd)
            cab = partial(cross_attention_block, ipsa, cpsa, mlp, norm=norm, use_kernels=use_kernels)
            stages.append(
                Stage(
                    PatchMerging(dim // 2, norm_layer, **dd) if i else None,
                    [cab(drop_path=rate) for rate in rates],
                    # The last stage's output norm is the model's final one.
                    norm() if out_norms[i] and i < len(depths) - 1 else nn.Identity(),
                )
            )
            self.feature_info.append({"num_chs": dim, "reduction": patch_size * 2**i, "module": f"stages.{i}"})
        self.stages = nn.Sequential(*stages)

        self.num_features = dim
        self.norm = norm_layer(dim, **dd)
        self.head = ClassifierHead(dim, num_classes, global_pool, drop_rate, **dd)
        self.head_hidden_size = dim * self.head.global_pool.feat_mult()
        self.init_weights(needs_reset=False)

    @torch.jit.ignore
    def init_weights(self, needs_reset: bool = True) -> None:
        named_apply(partial(init_weights_vit_timm, needs_reset=needs_reset), self)

    @torch.jit.ignore
    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters() if name.endswith("table")}

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        stage = r"^stages\.(\d+)"
        blocks = [(stage + r"\.downsample", (0,)), (stage + r"\.blocks\.(\d+)", None), (stage, (99999,))]
        return {
            "stem": r"^patch_embed|^pos_embed",
            "blocks": [*([(stage, None)] if coarse else blocks), (r"^norm", (99999,))],
        }

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        for stage in self.stages:
            stage.grad_checkpointing = enable  # type: ignore[assignment]

    @torch.jit.ignore
    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        check_choice("global_pool", global_pool, (*POOLS, None))
        self.num_classes = integer("num_classes", num_classes, least=0)
        self.global_pool = self.global_pool if global_pool is None else global_pool
        like = self.patch_embed.proj.weight
        dd: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
        self.head = ClassifierHead(self.num_features, num_classes, self.global_pool, self.head.drop.p, **dd)
        self.head.train(self.training)
        self.head_hidden_size = self.num_features * self.head.global_pool.feat_mult()
        init_weights_vit_timm(self.head.fc)
        self.forget_classes()

    def set_input_size(
        self, img_size: int | tuple[int, int] | None = None, window_size: int | Sequence[int] | None = None
    ) -> None:
        """Stores the position table at this size, and resizes the attention's weights to these windows."""
        windows = [] if window_size is None else _windows(window_size, len(self.stages))
        if img_size is not None:
            self.patch_embed.set_input_size(img_size)
            if isinstance(self.pos_embed, PositionGrid):
                self.pos_embed.set_grid(self.patch_embed.grid_size)
            self.record_args(img_size=self.patch_embed.img_size)
        for stage, window in zip(self.stages, windows, strict=False):
            for layer in stage.modules():
                if isinstance(layer, IPSA | CPSA):
                    layer.set_window_size(window)
        if windows:
            self.record_args(window_size=windows)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The chosen stages' outputs. `norm` applies the final norm to the last, and `stage_norms` to the others."""
        if output_fmt != "NCHW":
            raise ValueError("output_fmt must be 'NCHW'")
        take_indices, max_index = feature_take_indices(len(self.stages), indices)
        last = len(self.stages) - 1
        stop = max_index if stop_early or intermediates_only else last
        intermediates = []
        x = self.pos_drop(self.pos_embed(self.patch_embed(x)))
        for i, stage in enumerate(self.stages):
            if i <= stop:
                x = stage(x)
                if i in take_indices:
                    tokens = x.permute(0, 2, 3, 1)
                    if norm:
                        tokens = self.norm(tokens) if i == last else stage.out_norm(tokens)  # type: ignore[operator]
                    intermediates.append(tokens.permute(0, 3, 1, 2).contiguous())
        if intermediates_only:
            return intermediates
        return self._final_norm(x) if stop == last else x, intermediates

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        take_indices, max_index = feature_take_indices(len(self.stages), indices)
        shortened = max_index < len(self.stages) - 1
        if shortened:
            self.stages = self.stages[: max_index + 1]  # type: ignore[assignment]
            self.norm = self.stages[-1].out_norm
            self.num_features = self.feature_info[max_index]["num_chs"]
        if prune_norm:
            self.norm = nn.Identity()
        for i, stage in enumerate(self.stages):
            if prune_norm or i not in take_indices or i == max_index:
                stage.out_norm = nn.Identity()
        if prune_head or shortened:
            self.reset_classifier(0, "")
        return take_indices

    def _final_norm(self, x: Tensor) -> Tensor:
        return self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).contiguous()

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.pos_drop(self.pos_embed(self.patch_embed(x)))
        return self._final_norm(self.stages(x))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        if self.global_pool == "" and self.num_classes > 0 and not pre_logits:
            return self.head.fc(self.head.drop(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.head(x, pre_logits=True) if pre_logits else self.head(x)  # Any module may serve as the head.

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


def _cfg(**cfg: Any) -> dict[str, Any]:
    return {"pool_size": (7, 7), "first_conv": "patch_embed.proj", "classifier": "head.fc", "license": "mit", **cfg}


def _swin_cfg(inherited: str = "Swin-T's ImageNet-1k weights", **cfg: Any) -> dict[str, Any]:
    return _cfg(
        hf_hub_id="timm/swin_tiny_patch4_window7_224.ms_in1k",
        crop_pct=0.9,
        origin_url="https://github.com/microsoft/Swin-Transformer",
        description=f"{inherited} in the IPSA blocks, with every other block at the identity. "
        "A start for fine-tuning, not the paper's weights.",
        **cfg,
    )


def _distilled_cfg(variant: str, crop_pct: Any = 0.9) -> dict[str, Any]:
    return _cfg(
        hf_hub_id=distilled.SOURCES[variant],
        crop_pct=crop_pct,
        origin_url="https://github.com/microsoft/Swin-Transformer",
        description=distilled.description(variant),
    )


def _official_cfg(size: str) -> dict[str, Any]:
    return _cfg(
        url=f"{official.RELEASES}/download/v1.0/cat_{size}_new.pth",
        origin_url=official.REPOSITORY,
        description="The CAT authors' ImageNet-1k weights, from an address that is unverified.",
        **official.PREPROCESSING,
    )


default_cfgs = generate_default_cfgs(
    {
        f"cat_tiny.{distilled.TAG}": _distilled_cfg("cat_tiny", official.PREPROCESSING["crop_pct"]),
        "cat_tiny.official_in1k": _official_cfg("tiny"),
        f"cat_tiny.{selection.TAG}": _swin_cfg("Evenly spaced channels and heads of Swin-T", num_classes=0),
        f"cat_small.{distilled.TAG}": _distilled_cfg("cat_small"),
        "cat_small.swin_in1k": _swin_cfg(),
        "cat_small.official_in1k": _official_cfg("small"),
        f"cat_base.{distilled.TAG}": _distilled_cfg("cat_base"),
        "cat_base.swin_in1k": _swin_cfg(),
        "cat_base.official_in1k": _official_cfg("base"),
    }
)

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "cat_tiny": {"embed_dim": 64, "depths": (1, 1, 3, 1), "num_heads": (2, 4, 8, 16), "drop_path_rate": 0.1},
    "cat_small": {"embed_dim": 96, "depths": (1, 1, 3, 1), "num_heads": (3, 6, 12, 24), "drop_path_rate": 0.2},
    "cat_base": {"embed_dim": 96, "depths": (1, 1, 6, 1), "num_heads": (3, 6, 12, 24), "drop_path_rate": 0.3},
}
register_variants(CAT, ARCHITECTURES)


@register_model
def cat_tiny(pretrained: bool = False, **kwargs: Any) -> CAT:
    return create("cat_tiny", pretrained, **kwargs)


@register_model
def cat_small(pretrained: bool = False, **kwargs: Any) -> CAT:
    return create("cat_small", pretrained, **kwargs)


@register_model
def cat_base(pretrained: bool = False, **kwargs: Any) -> CAT:
    return create("cat_base", pretrained, **kwargs)
