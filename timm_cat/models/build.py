"""What the entry points share: building through timm, and loading weights whole or not at all.

timm's own loader skips tensors silently whenever the head changes, and cannot read the authors' files, so the weights
go in here, before timm attaches the cfg and wraps the model for features.
"""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch
from timm.models import build_model_with_cfg, resolve_pretrained_cfg
from timm.models.vision_transformer import init_weights_vit_timm
from torch import nn

from ..layers.options import pair
from ..weights import selection, swin
from ..weights.checkpoint import Checkpoint, Tensors, blaming
from ..weights.fit import fit, is_foreign, preprocessing_of
from ..weights.sources import fetch
from .features import feature_cfg

_logger = logging.getLogger("timm_cat")


def record_model_args(model: Any, **args: Any) -> None:
    """Keeps the constructor arguments current where timm's Hub export, and ours, read them."""
    model._model_args = getattr(model, "_model_args", {}) | args
    if "img_size" in args and hasattr(model, "pretrained_cfg"):
        size = pair("img_size", args["img_size"])
        model._traits = getattr(model, "_traits", {}) | {"img_size": size}
        model.pretrained_cfg["input_size"] = (model.in_chans, *size)


def _announce(checkpoint: Checkpoint, description: str | None) -> None:
    if swin.matches(checkpoint.tensors):
        # A warning, as INFO is hidden by default and these could be taken for the paper's.
        _logger.warning(description or f"Weights inherited from the Swin in {checkpoint.source}, not the paper's.")
    else:
        _logger.info(description or f"Weights from {checkpoint.source}")


class TakesForeignWeights(nn.Module):
    """Lets `load_state_dict`, and so timm's `checkpoint_path=`, take the formats that we can convert."""

    def _load_from_state_dict(self, state_dict: Tensors, prefix: str, *args: Any, **kwargs: Any) -> None:
        own = {name.removeprefix(prefix): tensor for name, tensor in state_dict.items() if name.startswith(prefix)}
        if is_foreign(own):
            checkpoint = Checkpoint(own, "the state dict")
            tensors = fit(checkpoint, self, head="keep" if self.num_classes else "new")
            _announce(checkpoint, None)
            for name in own:
                del state_dict[prefix + name]
            state_dict.update({prefix + name: tensor for name, tensor in tensors.items()})
            getattr(self, "pretrained_cfg", {}).update(preprocessing_of(checkpoint))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forget_class_names(self) -> None:
        for key in ("label_names", "label_descriptions"):
            getattr(self, "pretrained_cfg", {}).pop(key, None)


def _with_weights(cls: Callable[..., Any], args: dict[str, Any], checkpoint: Checkpoint, **fit_args: Any) -> Any:
    # On the meta device, a config that claims a huge model costs nothing before its weights are found wanting.
    model = cls(**args | {"device": "meta"})
    tensors = fit(checkpoint, model, **fit_args)
    model.to_empty(device=args.get("device") or torch.get_default_device())
    for module in model.modules():
        if hasattr(module, "init_non_persistent_buffers"):
            module.init_non_persistent_buffers()
    if model.load_state_dict(tensors, strict=False).missing_keys:
        init_weights_vit_timm(model.get_classifier())  # `fit` leaves out nothing else.
    return model


def create(
    cls: Callable[..., Any],
    variant: str,
    architecture: dict[str, Any],
    pretrained: bool | Checkpoint,
    pretrained_cfg: Any = None,
    pretrained_cfg_overlay: dict[str, Any] | None = None,
    cache_dir: Any = None,
    pretrained_model_args: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """`pretrained` may be weights already read, in place of those that the cfg points to."""
    resolved = resolve_pretrained_cfg(variant, pretrained_cfg, pretrained_cfg_overlay)
    cfg = dataclasses.replace(resolved, state_dict=None).to_dict()
    overlay = pretrained_cfg_overlay or {}
    is_folder = cfg.get("source") in ("hf-hub", "local-dir")
    features_only = kwargs.pop("features_only", False)
    features = {"feature_cls": kwargs.pop("feature_cls", None), "out_indices": kwargs.pop("out_indices", None)}
    features |= kwargs.pop("feature_cfg", {})
    args = architecture | kwargs

    checkpoint = pretrained if isinstance(pretrained, Checkpoint) else None
    if pretrained and checkpoint is None:
        checkpoint = fetch(cfg | {"state_dict": resolved.state_dict}, cache_dir)
        checkpoint.img_size = (pretrained_model_args or {}).get("img_size")
        if not is_folder:
            with blaming(checkpoint.source):
                cfg |= preprocessing_of(checkpoint) | {key: overlay[key] for key in overlay.keys() - {"state_dict"}}
            if resolved.state_dict or resolved.file:  # The tag no longer says what these weights are.
                cfg = {key: cfg[key] for key in cfg if key in overlay or key not in ("description", "origin_url")}
    if checkpoint and cfg.get("tag") == selection.TAG and swin.matches(checkpoint.tensors):
        with blaming(checkpoint.source):
            checkpoint.tensors = selection.select(checkpoint.tensors, args["embed_dim"])
    if "img_size" in kwargs and not is_folder and "input_size" not in overlay:
        cfg["input_size"] = (cfg["input_size"][0], *pair("img_size", kwargs["img_size"]))
    classes_changed = args.get("num_classes", cfg["num_classes"]) != cfg["num_classes"]
    if classes_changed:
        cfg = {key: value for key, value in cfg.items() if key not in ("label_names", "label_descriptions")}

    def build(**all_args: Any) -> Any:
        if checkpoint is None:
            model = cls(**all_args)
        else:
            if features_only or cfg["num_classes"] < 0:  # -1 is how train.py's --pretrained-path asks for a new head.
                head = "new"
            else:
                head = "if_fits" if classes_changed or ("num_classes" in kwargs and not is_folder) else "keep"
            model = _with_weights(cls, all_args, checkpoint, head=head)
            _announce(checkpoint, cfg.get("description"))
        record_model_args(model, **{key: all_args[key] for key in all_args.keys() - {"device", "dtype"}})
        return model

    chosen = feature_cfg(args, features.pop("feature_cls"), features.pop("out_indices")) if features_only else {}
    return build_model_with_cfg(
        build, variant, False, pretrained_cfg=cfg, feature_cfg=chosen | features, features_only=features_only, **args
    )
