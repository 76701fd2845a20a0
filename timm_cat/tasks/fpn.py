"""CAT with a feature pyramid, as a backbone for torchvision's detectors."""

import os
from collections import OrderedDict
from typing import Any

import timm
from torch import Tensor, nn
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool, LastLevelP6P7

from ..layers.options import check_choice, integer
from ..loading.load import load_model


class PyramidBackbone(nn.Module):
    """Maps images to five feature maps of `out_channels` each, finest first."""

    def __init__(self, body: Any, out_channels: int, extra_levels: nn.Module, frozen_stages: int) -> None:
        super().__init__()
        self.body = body
        self.out_channels = out_channels
        self.fpn = FeaturePyramidNetwork(body.feature_info.channels(), out_channels, extra_levels)
        cat = body.model
        self.fpn.to(cat.patch_embed.proj.weight)
        # As the authors count: their stage ends with the patch merging that begins our next one.
        parts = [[cat.patch_embed], [cat.pos_embed]]
        for stage, following in zip(cat.stages, [*cat.stages[1:], None], strict=True):
            parts.append([cat.pos_drop, stage.blocks, *([following.downsample] if following else [])])
        count = integer("frozen_stages", frozen_stages, least=-1, most=len(parts) - 1) + 1
        self._frozen = [module.requires_grad_(False) for part in parts[:count] for module in part]
        self.train()

    def train(self, mode: bool = True) -> "PyramidBackbone":
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return self.fpn(OrderedDict((str(level), features) for level, features in enumerate(self.body(x))))


def fpn_backbone(
    source: str | os.PathLike[str] = "cat_small",
    pretrained: bool = True,
    detector: str = "rcnn",
    out_channels: int = 256,
    frozen_stages: int = -1,
    **model_args: Any,
) -> PyramidBackbone:
    """The `backbone` argument of torchvision's detectors. The pyramid starts at random.

    Args:
        source: Anything that `load_model` takes, or with `pretrained=False` a model name.
        pretrained: Whether to load the source's weights.
        detector: "rcnn" gives strides 4 to 64, for Mask and Faster R-CNN; "retinanet" gives 8 to 128, for FCOS too.
        out_channels: The pyramid's width.
        frozen_stages: 0 freezes the stem, 1 the position table too, and each step above that one more stage.
        model_args: Passed to the model.
    """
    check_choice("detector", detector, ("rcnn", "retinanet"))
    width = integer("out_channels", out_channels)
    indices, extra = (4, LastLevelMaxPool()) if detector == "rcnn" else (3, LastLevelP6P7(width, width))
    if not pretrained and not timm.is_model(os.fspath(source)):
        raise ValueError(f"With pretrained=False the source must be a model name, got {source!r}")
    args: dict[str, Any] = {"features_only": True, "out_indices": indices, "stage_norms": True} | model_args
    try:
        body = load_model(source, **args) if pretrained else timm.create_model(os.fspath(source), **args)
    except TypeError as error:
        if "stage_norms" in str(error):
            raise ValueError(f"A feature pyramid needs a CAT, and {source} is not one") from error
        raise
    return PyramidBackbone(body, width, extra, frozen_stages)
