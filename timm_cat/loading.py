"""`load_model`: a ready model from a weight file, a Hub folder or a name."""

import os
from pathlib import Path
from typing import Any

import timm
from timm.models import get_pretrained_cfg, split_model_name_tag
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path

from .labels import Labels, imagenet_names, read_labels
from .layers.options import MAX_CHANNELS, check_choice, integer, pair
from .layers.patches import patch_grid
from .models import cat, vit
from .models.build import create
from .preprocessing import PREPROCESSING_KEYS, checked_preprocessing
from .weights import official
from .weights.architecture import read_architecture, read_input_and_classes
from .weights.checkpoint import Checkpoint, blaming
from .weights.fit import fit, preprocessing_of
from .weights.read import read_checkpoint
from .weights.sources import WEIGHT_FILES, fetch

ARCHITECTURES = cat.ARCHITECTURES | vit.ARCHITECTURES

Config = tuple[str, dict[str, Any], dict[str, Any]]  # A variant, its model arguments and its pretrained cfg.


def _model_class(variant: str) -> Any:
    return cat.CAT if variant in cat.ARCHITECTURES else vit.ClassicViT


def _named_config(name: str) -> Config:
    """Resolves any name that `timm.create_model` takes, without the weights."""
    scheme, _, location = name.partition(":")
    if scheme in ("hf-hub", "hf_hub", "local-dir"):
        with blaming(f"{location}/config.json"):
            load = load_model_config_from_path if scheme == "local-dir" else load_model_config_from_hf
            cfg, variant, args = load(location)
            check_choice("architecture", variant, list(ARCHITECTURES))
            cfg = timm.models.PretrainedCfg(**cfg).to_dict()
            stated = {"num_classes": cfg["num_classes"], "in_chans": cfg["input_size"][0]}
            return variant, ARCHITECTURES[variant] | stated | args, cfg
    variant = split_model_name_tag(name)[0]
    if variant not in ARCHITECTURES:
        raise ValueError(f"{name!r} is not one of timm-cat's models: {', '.join(ARCHITECTURES)}")
    registered: Any = get_pretrained_cfg(name, allow_unregistered=False)
    return variant, dict(ARCHITECTURES[variant]), registered.to_dict()


def _nearest_variant(family: str, args: dict[str, Any]) -> str:
    """Any variant can build any architecture of its family; the closest makes the truest name."""

    def likeness(variant: str) -> list[bool]:
        known: dict[str, Any] = {"pos_embed": "learn", "patch_size": 4} | ARCHITECTURES[variant]
        return [
            known["pos_embed"] == args["pos_embed"],
            pair("patch_size", known["patch_size"]) == pair("patch_size", args["patch_size"]),
            known["embed_dim"] == args["embed_dim"],
            list(known.get("depths", ())) == list(args.get("depths", ())),
        ]

    return max((variant for variant in ARCHITECTURES if variant.startswith(family)), key=likeness)


def _file_config(checkpoint: Checkpoint, name: str | None, overrides: dict[str, Any]) -> Config:
    train_args = checkpoint.train_args
    if not name and "model_kwargs" in train_args:
        name = train_args["model"]
    if name:
        variant, args, named = _named_config(name)
        args |= train_args.get("model_kwargs") or {}
        args |= {"global_pool": train_args["gp"]} if train_args.get("gp") is not None else {}
        args |= read_input_and_classes(checkpoint)
        cfg = {key: named[key] for key in PREPROCESSING_KEYS}
        if "img_size" in (train_args.get("model_kwargs") or {}):
            cfg["input_size"] = (args["in_chans"], *pair("img_size", args["img_size"]))
    else:
        family, args = read_architecture(checkpoint, overrides)
        variant = _nearest_variant(family, args)
        named = _named_config(variant)[2]
        # vit-pytorch prescribes no preprocessing, so its weights get timm's defaults.
        cfg = {key: named[key] for key in PREPROCESSING_KEYS} if family == "cat" else {}
        cfg["input_size"] = (args["in_chans"], *pair("img_size", args.get("img_size", 224)))
    cfg |= preprocessing_of(checkpoint) | {key: named[key] for key in ("first_conv", "classifier")}
    cfg |= {"num_classes": args["num_classes"], "description": f"Weights from the file {Path(checkpoint.source).name}."}
    if official.matches(checkpoint.tensors) and args["num_classes"] == 1000:
        cfg["label_names"] = imagenet_names()  # Their classifier's code trains on nothing else.
    return variant, args, cfg


def _as_name(source: str) -> str | None:
    """What `timm.create_model` would call the source, or None for a lone file."""
    path = Path(source)
    if path.is_dir():
        return f"local-dir:{source}"
    if path.exists():
        return (
            f"local-dir:{path.parent}"
            if path.name == WEIGHT_FILES[0] and path.with_name("config.json").exists()
            else None
        )
    if source.startswith(("hf-hub:", "hf_hub:", "local-dir:")) or split_model_name_tag(source)[0] in ARCHITECTURES:
        return source
    raise FileNotFoundError(
        f"{source}: no such file or folder, nor one of timm-cat's models: {', '.join(ARCHITECTURES)}"
    )


def load_model(
    path: str | os.PathLike[str],
    *,
    model: str | None = None,
    labels: Labels | None = None,
    use_ema: bool = True,
    **overrides: Any,
) -> Any:
    """Returns the model in eval mode, with its preprocessing and class names in `pretrained_cfg`.

    Args:
        path: A weight file, a Hub folder, or a name that `timm.create_model` takes.
        model: The registered name of a file's architecture, in place of reading it from the file.
        labels: Class names, a class-map file, or the training folder.
        use_ema: Prefer a training checkpoint's EMA weights.
        overrides: Model arguments, and `input_size`, `crop_pct`, `crop_mode`, `interpolation`, `mean` or `std`.
    """
    source = os.fspath(path)
    overrides = {key: value for key, value in overrides.items() if value is not None}
    preprocessing = {key: overrides.pop(key) for key in PREPROCESSING_KEYS if key in overrides}
    if name := _as_name(source):
        variant, args, cfg = _named_config(name)
        if model and _named_config(model)[0] != variant:
            raise ValueError(f"{source} is a {variant}, not a {model}")
        checkpoint = fetch(cfg)
        if "source" not in cfg:
            cfg["label_names"] = imagenet_names() if cfg["num_classes"] == 1000 else None
    else:
        checkpoint = read_checkpoint(source, use_ema)
        with blaming(source):
            variant, args, cfg = _file_config(checkpoint, model, overrides)

    cls = _model_class(variant)
    with blaming(checkpoint.source):
        args = {key: value for key, value in args.items() if key not in ("device", "dtype")}
        if name is None or "source" in cfg:
            # The file must be exactly what it is described as, before any override may adapt it.
            fit(checkpoint, cls(**args, device="meta"), adapt=False)
        checkpoint.img_size = args.get("img_size")
        if args.get("pos_embed") == "sincos":
            args.setdefault("sincos_grid", patch_grid(args["img_size"], args["patch_size"]))
        if "img_size" in overrides:
            cfg["input_size"] = pair("img_size", overrides["img_size"])
        channels = integer("in_chans", (args | overrides).get("in_chans", 3), most=MAX_CHANNELS)
        cfg |= checked_preprocessing(cfg | preprocessing, channels)
    loaded = create(cls, variant, args, checkpoint, cfg, {"input_size": cfg["input_size"]}, **overrides)
    if labels is not None:
        loaded.forget_class_names()
        loaded.pretrained_cfg["label_names"] = read_labels(labels, loaded.num_classes)
    return loaded.eval()
