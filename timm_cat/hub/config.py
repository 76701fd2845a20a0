"""A model's `config.json`."""

import json
from typing import Any

from ..labels import class_names
from ..models import CAT, ClassicViT
from ..preprocessing import data_config

# Not the architecture's business. transformers passes `num_classes` itself, and fails if it is here too.
_LEFT_OUT = ("num_classes", "use_kernels", "device", "dtype")
_KEPT_CFG = ("tag", "first_conv", "classifier", "license", "description", "origin_url")


def _model_args(model: Any) -> dict[str, Any]:
    args = model._model_args | {"global_pool": model.global_pool, "in_chans": model.in_chans}
    args = {key: args[key] for key in sorted(args) if key not in _LEFT_OUT and not key.endswith("_rate")}
    for key, value in args.items():
        try:
            json.dumps(value)
        except TypeError:
            raise ValueError(f"{key}={value!r} cannot go into config.json: give it by name, as in 'gelu'") from None
    return args


def hub_config(model: Any) -> dict[str, Any]:
    if not isinstance(model, CAT | ClassicViT) or not hasattr(model, "pretrained_cfg"):
        raise ValueError(f"Expected a whole model from timm.create_model or load_model, got a {type(model).__name__}")
    cfg: Any = model.pretrained_cfg
    preprocessing = data_config(model)
    return {
        "architecture": cfg["architecture"],
        "num_classes": model.num_classes,
        "num_features": model.num_features,
        "model_args": _model_args(model),
        "pretrained_cfg": preprocessing | {key: cfg[key] for key in _KEPT_CFG if cfg.get(key)},
        # Always stated: transformers takes any 1,000 unnamed classes for ImageNet's.
        "label_names": class_names(model),
    }
