"""Settles what a checkpoint is, once, for `timm.create_model` and `load_model` alike.

Each of these overrides the ones before it:

1. the defaults of the model's name, and the custom of the file's format
2. the checkpoint's own description or, where it has none, the model that its train.py run began with
3. the `args` of the run
4. the sizes that the tensors show: classes, channels, windows and the position table
5. a folder's config.json
6. the caller
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..layers.options import MAX_CHANNELS, integer, pair
from ..layers.patches import patch_grid
from ..weights.architecture import read_sizes, read_windows
from ..weights.checkpoint import STEM, Checkpoint, Facts, Tensors, blaming, shape_of
from ..weights.description import LABEL_KEYS, UNNAMED, as_json
from ..weights.formats import AUTHORS, Format, another_architecture, recognise
from ..weights.preprocessing import PREPROCESSING_KEYS, checked_preprocessing
from . import labels, training_run
from .variants import ARCHITECTURES, is_folder, nearest_variant, read_name

_STRUCTURE_KEYS = ("architecture", "first_conv", "classifier", "pool_size")


@dataclass
class Resolved:
    variant: str
    args: dict[str, Any]  # Of the model to build.
    cfg: dict[str, Any]
    tensors: Tensors  # Under our names.
    format: Format
    source: str
    is_file: bool
    changed: set[str]  # The arguments in which the caller departs from the file.
    trained_size: Any
    notes: list[str]


def _stated(checkpoint: Checkpoint, format: Format, cache_dir: Any) -> Facts:
    """Steps 2 and 3."""
    run, stated = checkpoint.trainer_args, checkpoint.description
    channels = shape_of(checkpoint.tensors, STEM, 4)[1] if STEM in checkpoint.tensors else 3
    if format.is_ours and training_run.is_train_py(run):
        stated = stated if stated.variant else training_run.start(run, cache_dir)
        inherited, stated = stated.cfg.get("label_names"), stated | training_run.settings(run, channels)
        stated.cfg["label_names"] = labels.names_of_run(run, inherited)
    if stated.variant not in (None, *ARCHITECTURES):
        raise ValueError(f"it holds a {stated.variant}, which this release of timm-cat does not have")
    return stated | Facts(cfg=training_run.preprocessing(run, channels))


def _architecture(
    checkpoint: Checkpoint, format: Format, named: Facts, stated: Facts, given: dict[str, Any], is_file: bool
) -> tuple[str, dict[str, Any], Tensors]:
    """The model that the file holds, and its tensors under our names."""
    variant = named.variant or stated.variant
    if variant and not variant.startswith(format.family):
        raise another_architecture(checkpoint.tensors, variant)
    defaults = ARCHITECTURES[variant] if variant else {}
    args = defaults | format.stated_args(checkpoint) | stated.args
    if variant != stated.variant:  # The name then says what the file must be, but for its size.
        args |= {key: value for key, value in defaults.items() if key != "img_size"}
    pooling = {"global_pool": "token"} if variant and format.family == "vit" else {}
    known = pooling | args | named.args | given
    tensors = format.convert(checkpoint, known)

    tells_size = bool(stated.variant) or not is_file
    own_size, given_size = (args | named.args).get("img_size"), given.get("img_size")
    likely_sizes = [own_size, given_size] if tells_size else [given_size, own_size]
    if variant is None:
        if format.read_args is None:
            raise ValueError(
                "it holds another architecture, whose weights a model of ours can inherit: name that model"
            )
        args = format.read_args(tensors, known) | args
        variant = nearest_variant(format.family, args)
    elif format.read_args and format.family == "cat" and set(windows := read_windows(tensors)) != {7}:
        args["window_size"] = windows
    args |= read_sizes(tensors, [*likely_sizes, 224])
    if is_folder(named.cfg):
        args |= {"num_classes": named.cfg["num_classes"], "in_chans": named.cfg["input_size"][0]} | named.args
        args |= checkpoint.description.args
    if args.get("pos_embed") == "sincos" and (tells_size or "pos_embed" in tensors):
        args.setdefault("sincos_grid", patch_grid(args["img_size"], args["patch_size"]))
    return variant, args, tensors


def _file_cfg(variant: str, named: Facts, format: Format, stated: Facts, args: dict[str, Any]) -> dict[str, Any]:
    """A tag lends a file its preprocessing, but not its licence or origin."""
    lent = named.cfg or read_name(variant, for_file=True).cfg
    # A ViT that nobody named gets timm's defaults, as vit-pytorch prescribes no preprocessing.
    is_named = named.variant or stated.variant or format.family == "cat"
    cfg = {key: lent[key] for key in _STRUCTURE_KEYS + (PREPROCESSING_KEYS if is_named else ()) if key in lent}
    cfg |= {"input_size": pair("img_size", args["img_size"])} if "img_size" in args else {}
    return cfg | format.preprocessing | stated.cfg


def _assumed(format: Format, witnesses: Facts, args: dict[str, Any], cfg: dict[str, Any], has_table: bool) -> list[str]:
    """What neither the file nor the caller said, and the tensors do not show."""
    values = {"input_size": cfg["input_size"]} if not has_table else {}
    values |= {key: cfg[key] for key in ("crop_pct", "interpolation", "mean", "std")}
    values = {key: value for key, value in values.items() if key not in witnesses.cfg | format.preprocessing}
    if format.is_ours and not witnesses.variant:
        pooling = args.get("global_pool", "avg" if format.family == "cat" else "token")
        usual = {"global_pool": pooling, "act_layer": "gelu", "norm_layer": "layernorm"}
        values = {key: value for key, value in usual.items() if key not in witnesses.args} | values
    settings = ", ".join(f"{key}={value!r}" for key, value in values.items())
    return [f"The file does not state these, so they are assumed: {settings}."] if values else []


def resolve(checkpoint: Checkpoint, named: Facts, given: Facts, is_file: bool, cache_dir: Any = None) -> Resolved:
    """`named` is what the caller's name or folder says. `is_file` means that the weights are not that name's own."""
    with blaming(checkpoint.source):
        format = recognise(checkpoint.tensors, f"{named.variant}.{named.cfg.get('tag')}")
        assert format  # Or the file would not have been read.
        stated = _stated(checkpoint, format, cache_dir)
        variant, trained, tensors = _architecture(checkpoint, format, named, stated, given.args, is_file)
        changed = {key for key, value in given.args.items() if as_json(value) != as_json(trained.get(key))}
        args = trained | {key: given.args[key] for key in changed}
        if unnamed := [key for key, value in args.items() if isinstance(value, str) and value == UNNAMED]:
            raise ValueError(f"it was trained with a custom {unnamed[0]}: pass that to load_model")

        cfg = _file_cfg(variant, named, format, stated, trained) if is_file else dict(named.cfg)
        if is_file:
            cfg["description"] = f"Weights from the file {Path(checkpoint.source).name}."
        # The tags are all ImageNet's, and the authors' classifier trains on nothing else.
        if trained["num_classes"] == 1000 and not is_folder(cfg) and (not is_file or format is AUTHORS):
            cfg["label_names"] = labels.imagenet_names()
        if len(cfg.get("label_names") or ()) != trained["num_classes"]:
            cfg = {key: value for key, value in cfg.items() if key not in LABEL_KEYS}

        resized = {}
        if "img_size" in given.args and as_json(given.args["img_size"]) != as_json(named.args.get("img_size")):
            resized["input_size"] = pair("img_size", given.args["img_size"])  # Not timm repeating a folder's own.
        channels = integer("in_chans", args["in_chans"], most=MAX_CHANNELS)
        if "in_chans" in changed and "input_img_mode" not in changed:
            args.pop("input_img_mode", None)
        cfg |= {"num_classes": trained["num_classes"]} | resized | given.cfg
        cfg |= checked_preprocessing(cfg, channels)

        notes = checkpoint.notes
        if is_file:
            witnesses = stated | Facts(None, given.args, resized | given.cfg)
            has_table = "pos_embed.table" in tensors or "pos_embed" in tensors
            notes = notes + _assumed(format, witnesses, args, cfg, has_table)
    trained_size = trained.get("img_size")
    return Resolved(variant, args, cfg, tensors, format, checkpoint.source, is_file, changed, trained_size, notes)
