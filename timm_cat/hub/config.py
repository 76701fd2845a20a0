"""A model's `config.json`."""

from typing import Any

from timm.data import infer_imagenet_subset

from ..loading.labels import Labels, class_names, imagenet_names, read_labels
from ..models import CAT, ClassicViT
from ..weights.description import UNNAMED, describe
from ..weights.preprocessing import data_config

_KEPT_CFG = ("tag", "first_conv", "classifier", "license", "description", "origin_url")


def hub_config(model: Any, labels: Labels | None = None) -> dict[str, Any]:
    if not isinstance(model, CAT | ClassicViT) or not hasattr(model, "pretrained_cfg"):
        raise ValueError(f"Expected a whole model from timm.create_model or load_model, got a {type(model).__name__}")
    cfg: Any = model.pretrained_cfg
    args, names = describe(model).args, class_names(model)
    if labels is not None:
        names = read_labels(labels, len(names), {}, names)
    if unnamed := [key for key in ("act_layer", "norm_layer") if args.get(key) == UNNAMED]:
        raise ValueError(f"A custom {unnamed[0]} cannot go into config.json: give it by name, as in 'gelu'")
    num_classes = args.pop("num_classes")  # transformers passes it itself, and fails if it is among the arguments.
    kept = {key: cfg[key] for key in _KEPT_CFG if cfg.get(key)}
    config = {
        "architecture": cfg["architecture"],
        "num_classes": num_classes,
        "num_features": model.num_features,
        "model_args": args,
        "pretrained_cfg": data_config(model) | kept | {"label_names": names},
    }
    if args.get("scores") == "sigmoid":
        config["problem_type"] = "multi_label_classification"
    # transformers would keep a top-level `label_names` over any names that it is given later. But without one, it
    # takes a count like ImageNet's for ImageNet.
    if not infer_imagenet_subset({"num_classes": num_classes}):
        config["id2label"] = dict(enumerate(names))
    elif tuple(names) != imagenet_names():
        config["label_names"] = names
    return config
