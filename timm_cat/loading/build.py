"""Building through timm, with weights that load whole or not at all.

timm's own loader skips tensors silently whenever the head changes, and cannot read the authors' files, so the weights
go in here, before timm attaches the cfg and wraps the model for features.
"""

import dataclasses
import logging
from contextlib import nullcontext
from typing import Any

import torch
from timm.models import build_model_with_cfg, resolve_pretrained_cfg
from timm.models.vision_transformer import init_weights_vit_timm

from ..layers.options import pair
from ..weights.checkpoint import Facts, blaming
from ..weights.description import FEATURE_ARGS, LABEL_KEYS, architectural, as_json
from ..weights.fit import fit
from .resolve import Resolved, resolve
from .variants import ARCHITECTURES, CLASSES, is_folder, read_name

_logger = logging.getLogger("timm_cat")


def announce(source: str, is_inherited: bool, description: str | None = None) -> None:
    if is_inherited:  # A warning, as INFO is hidden by default and these could be taken for the paper's.
        _logger.warning(description or f"Weights inherited from the Swin in {source}, not the paper's.")
    else:
        _logger.info(description or f"Weights from {source}")


def _with_weights(weights: Resolved, args: dict[str, Any], keep_head: bool) -> tuple[Any, bool]:
    """The model, and whether it has the file's head."""
    with nullcontext() if weights.changed else blaming(weights.source):  # The fault may be the caller's.
        # On the meta device, a config that claims a huge model costs nothing before its weights are found wanting.
        model = CLASSES[weights.variant](**args | {"device": "meta"})
    with blaming(weights.source):
        tensors = fit(weights.tensors, weights.format, model, weights.changed, weights.trained_size, keep_head)
    model.to_empty(device=args.get("device") or torch.get_default_device())
    if model.load_state_dict(tensors, strict=False).missing_keys:
        init_weights_vit_timm(model.get_classifier())  # `fit` leaves out nothing else.
    return model, any(name.startswith("head.") for name in tensors)


def split_feature_args(kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    features = {key: value for key, value in kwargs.items() if key in FEATURE_ARGS}
    return {key: value for key, value in kwargs.items() if key not in features}, features


def _build(variant: str, args: dict[str, Any], cfg: dict[str, Any], features: dict[str, Any], make: Any) -> Any:
    options = {}
    if features.get("features_only"):
        from .features import feature_cfg  # It needs a private class of timm's, which a whole model does not.

        options = {"features_only": True, "feature_cfg": feature_cfg(args, **features)}
    return build_model_with_cfg(make, variant, False, pretrained_cfg=cfg, **options, **args)


def build_resolved(weights: Resolved, features: dict[str, Any]) -> Any:
    keep_head = not features.get("features_only") and weights.cfg["num_classes"] >= 0
    has_old_head = False

    def make(**args: Any) -> Any:
        nonlocal has_old_head
        model, has_old_head = _with_weights(weights, args, keep_head)
        return model

    model = _build(weights.variant, weights.args, weights.cfg, features, make)
    if not has_old_head and hasattr(model, "forget_classes"):
        model.forget_classes()
        model.set_meaning(scores=weights.args["scores"] if "scores" in weights.changed else None)
    description = None if weights.is_file else weights.cfg.get("description", "").partition("\n")[0]
    announce(weights.source, weights.format.complete is not None, description)
    for note in weights.notes:
        _logger.warning("%s: %s", weights.source, note)
    return model


def create(
    variant: str,
    pretrained: bool,
    pretrained_cfg: Any = None,
    pretrained_cfg_overlay: dict[str, Any] | None = None,
    cache_dir: Any = None,
    pretrained_model_args: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """What every entry point does. timm has already merged a folder's `pretrained_model_args` into `kwargs`."""
    kwargs, features = split_feature_args(kwargs)
    overlay, folder_args = pretrained_cfg_overlay or {}, architectural(pretrained_model_args or {})
    if pretrained and not pretrained_cfg and any(map(overlay.get, ("file", "state_dict", "url", "hf_hub_id"))):
        pretrained_cfg = read_name(variant, for_file=True).cfg
    resolved = resolve_pretrained_cfg(variant, pretrained_cfg, overlay)
    cfg = dataclasses.replace(resolved, state_dict=None).to_dict()

    if pretrained:
        from ..weights.sources import fetch  # It needs timm's private helpers, which building a model does not.

        checkpoint = fetch(cfg | {"state_dict": resolved.state_dict}, cache_dir)
        is_file = not is_folder(cfg) and bool(resolved.file or resolved.state_dict)
        given = Facts(None, kwargs, {key: overlay[key] for key in overlay.keys() - {"state_dict"}})
        weights = resolve(checkpoint, Facts(variant, folder_args, cfg), given, is_file, cache_dir)
        if cfg["num_classes"] < 0:  # How train.py's --pretrained-path asks for a new head.
            weights.cfg["num_classes"], weights.args["num_classes"] = -1, kwargs.get("num_classes", 1000)
        return build_resolved(weights, features)

    if as_json(kwargs.get("img_size")) != as_json(folder_args.get("img_size")) and "input_size" not in overlay:
        cfg["input_size"] = (cfg["input_size"][0], *pair("img_size", kwargs["img_size"]))
    if kwargs.get("num_classes", cfg["num_classes"]) != cfg["num_classes"]:
        cfg = {key: value for key, value in cfg.items() if key not in LABEL_KEYS}
    return _build(variant, ARCHITECTURES[variant] | kwargs, cfg, features, CLASSES[variant])
