"""The peers, with dense random weights, and our models holding the same weights."""

import importlib.util
import sys
import types
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import timm
import torch
from torch import nn

from timm_cat.engines.extras import require
from timm_cat.models import cat, vit
from timm_cat.weights import official
from timm_cat.weights.checkpoint import Checkpoint

SWIN = "timm's Swin-T"


def _import(path: Path) -> Any:
    """Their dense backbone imports mmdet only to register itself."""
    framework = mock.MagicMock()
    framework.BACKBONES.register_module.return_value = lambda cls: cls
    absent = ("mmcv", "mmcv.runner", "mmcv_custom", "mmdet", "mmdet.utils", "mmdet.models", "mmdet.models.builder")
    spec: Any = importlib.util.spec_from_file_location("authors_cat", path)
    module = importlib.util.module_from_spec(spec)
    sys.modules.update(dict.fromkeys(absent, framework), authors_cat=module)
    warnings.filterwarnings(
        "ignore", module="authors_cat|torch.functional|timm.models.layers|torch.utils.checkpoint|torch._dynamo"
    )
    spec.loader.exec_module(module)
    for name in absent:
        del sys.modules[name]
    return module


def dense_random(model: nn.Module) -> nn.Module:
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
    return model.eval()


def authors_classifier(checkout: Path, name: str, checkpointing: bool = False, **args: Any) -> nn.Module:
    """As published it always recomputes its activations. Without that it is faster, in inference too."""
    module = _import(checkout / "src/cat.py")
    if not checkpointing:
        module.checkpoint = types.SimpleNamespace(checkpoint=lambda block, x: block(x))
    torch.manual_seed(0)
    return dense_random(module.CAT(ape=True, **cat.ARCHITECTURES[name] | args))


def authors_like(checkout: Path, name: str, ours: nn.Module) -> nn.Module:
    """Their classifier with our model's weights."""
    peer, weights = authors_classifier(checkout, name), ours.state_dict()
    # The conversion renames and reshapes, so what it returns are views of their parameters.
    theirs = {key: parameter.data for key, parameter in peer.named_parameters()}
    for key, view in official.convert(Checkpoint(theirs, name), {}).items():
        view.copy_(weights[key])
    return peer


def authors_backbone(checkout: Path, name: str, **args: Any) -> nn.Module:
    module = _import(checkout / "detection/cat.py")
    module.PatchProjection = module.PatchMerging  # The former crashes on an odd-sized map.
    torch.manual_seed(0)
    backbone = module.CAT(ape=True, **cat.ARCHITECTURES[name] | args)
    dense_random(backbone)  # Their `eval` returns None.
    return backbone


def our_cat(peer: nn.Module, name: str, **args: Any) -> nn.Module:
    if hasattr(peer, "norm0"):
        args |= {"features_only": True, "stage_norms": True}
    overlay = {"state_dict": peer.state_dict()}
    return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **args).eval()


def swin(**args: Any) -> nn.Module:
    """What people would pick in place of CAT. It has three quarters of cat_small's multiply-adds."""
    return timm.create_model("swin_tiny_patch4_window7_224", **args).eval()


def vit_peers(name: str) -> tuple[nn.Module, nn.Module, nn.Module]:
    """vit-pytorch's ViT, timm's of the same size, and ours with the former's weights."""
    args = {key: value for key, value in vit.ARCHITECTURES[name].items() if key != "pos_embed"}
    dim, heads = args["embed_dim"], args["num_heads"]
    sizes = {"image_size": args["img_size"], "patch_size": args["patch_size"], "num_classes": 1000}
    peer = dense_random(require("vit_pytorch", "bench").ViT(dim=dim, depth=12, heads=heads, mlp_dim=4 * dim, **sizes))
    ours = timm.create_model(name, patch_norm=True).eval()
    ours.load_state_dict(peer.state_dict())
    return peer, timm.models.VisionTransformer(**args).eval(), ours
