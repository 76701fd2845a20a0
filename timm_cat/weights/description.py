"""What a state dict says of itself: a JSON string in its `_metadata`, which adds no key and needs no pickled class."""

import json
from collections import OrderedDict
from typing import Any

from timm.layers import get_act_layer, get_norm_layer
from torch import nn

from .checkpoint import Facts, Tensors
from .preprocessing import PREPROCESSING_KEYS, current_cfg

KEY = "timm_cat"
UNNAMED = "<a callable with no name in timm>"
LABEL_KEYS = ("label_names", "label_descriptions")
FEATURE_ARGS = ("features_only", "feature_cls", "out_indices", "feature_cfg")
_LAYER_GETTERS = {"act_layer": get_act_layer, "norm_layer": get_norm_layer}
_DEFAULT_LAYERS = {"act_layer": nn.GELU, "norm_layer": nn.LayerNorm}


def architectural(args: dict[str, Any]) -> dict[str, Any]:
    """Without the arguments that belong to one run or one machine."""
    left_out = ("use_kernels", "device", "dtype", *FEATURE_ARGS)
    return {key: args[key] for key in sorted(args) if key not in left_out and not key.endswith("_rate")}


def _timms_name(key: str, layer: Any) -> str:
    name = getattr(layer, "__name__", "").lower()
    try:
        return name if name and _LAYER_GETTERS[key](name) is layer else UNNAMED
    except KeyError:
        return UNNAMED


def classifier_width(model: Any) -> int:
    """Read from the head itself, which may have been replaced by hand."""
    head = getattr(model, "head", None)
    layers = (
        [module for module in head.modules() if isinstance(module, nn.Linear)] if isinstance(head, nn.Module) else []
    )
    return layers[-1].out_features if layers else 0


def score_function(model: Any) -> str:
    """A softmax over one logit would always be certain."""
    return "sigmoid" if classifier_width(model) == 1 else model.scores or "softmax"


def describe(model: Any) -> Facts:
    cfg = current_cfg(model)
    current = {name: getattr(model, name) for name in ("global_pool", "in_chans", "scores", "input_img_mode")}
    args = architectural(model._model_args | current | {"num_classes": classifier_width(model)})
    for key in args.keys() & _LAYER_GETTERS.keys():
        if not isinstance(args[key], str):
            args[key] = None if args[key] is _DEFAULT_LAYERS[key] else _timms_name(key, args[key])
    names = cfg.get("label_names")
    keys = PREPROCESSING_KEYS + (LABEL_KEYS if names is not None and len(names) == args["num_classes"] else ())
    return Facts(
        cfg.get("architecture", model.default_variant),
        {key: value for key, value in args.items() if value is not None},
        {key: cfg[key] for key in keys if cfg.get(key) is not None},
    )


def as_json(value: Any, **options: Any) -> str:
    # Sizes, means and names often come from NumPy or torch.
    return json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v), **options)


def as_text(facts: Facts) -> str:
    return as_json({"architecture": facts.variant, "model_args": facts.args, "cfg": facts.cfg})


def write(model: Any, state: Tensors, prefix: str, local_metadata: dict[str, Any]) -> None:
    """A hook for `register_state_dict_post_hook`."""
    local_metadata[KEY] = as_text(describe(model))


def descriptions_in(state: Any) -> dict[str, str]:
    """By the name of the module that each describes."""
    metadata = getattr(state, "_metadata", None)
    entries = metadata.items() if isinstance(metadata, dict) else ()
    return {module: entry[KEY] for module, entry in entries if isinstance(entry, dict) and KEY in entry}


def attach(tensors: Tensors, metadata: dict[str, str]) -> Tensors:
    """Gives a safetensors file's tensors the description in its header."""
    state: Any = OrderedDict(tensors)
    state._metadata = {"": metadata}
    return state


def parse(text: str) -> Facts:
    description = json.loads(text)
    cfg = {key: value for key, value in description["cfg"].items() if key in PREPROCESSING_KEYS + LABEL_KEYS}
    return Facts(description["architecture"], architectural(description["model_args"]), cfg)
