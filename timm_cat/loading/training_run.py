"""What the `args` in a training checkpoint say."""

from contextlib import suppress
from typing import Any

from ..layers.options import pair
from ..weights.checkpoint import Facts
from ..weights.description import LABEL_KEYS, architectural
from ..weights.preprocessing import PREPROCESSING_KEYS, checked_preprocessing
from .variants import is_name, read_name


def is_train_py(args: dict[str, Any]) -> bool:
    return "model_kwargs" in args and isinstance(args.get("model"), str)


def preprocessing(args: dict[str, Any], channels: int) -> dict[str, Any]:
    """Other trainers use train.py's names too. Where one means something else by a name, it is passed over."""
    stated = {key: args[key] for key in PREPROCESSING_KEYS if args.get(key)}
    size = stated.get("input_size") or args.get("img_size")
    if size:
        stated["input_size"] = (size, size) if isinstance(size, int) else size
    usable = {}
    for key, value in stated.items():
        with suppress(*(() if is_train_py(args) else (ValueError, TypeError))):
            usable[key] = checked_preprocessing({key: value}, channels)[key]
    return usable


def start(args: dict[str, Any], cache_dir: Any) -> Facts:
    """The model that a train.py run began with, for a checkpoint that does not describe itself."""
    if not is_name(args["model"]):
        return Facts()
    try:
        named = read_name(args["model"], cache_dir, for_file=True)
    except OSError:  # The folder is gone. What must be assumed in its place gets named.
        return Facts()
    cfg = {key: named.cfg[key] for key in PREPROCESSING_KEYS + LABEL_KEYS if key in named.cfg}
    if size := (args["model_kwargs"] or {}).get("img_size"):
        cfg["input_size"] = pair("img_size", size)
    return Facts(named.variant, named.args, cfg)


def settings(args: dict[str, Any], channels: int) -> Facts:
    """What a train.py run did, whatever the model that it began with said."""
    reads_mode = not (args.get("dataset") or "").startswith("torch/")  # torchvision's datasets ignore the option.
    model_args = {
        "input_img_mode": (reads_mode and args.get("input_img_mode")) or ("RGB" if channels == 3 else "L"),
        "scores": "sigmoid" if args.get("task") == "multilabel" else None,
    }
    if args.get("gp") is not None:
        model_args["global_pool"] = args["gp"]
    model_args |= architectural(args["model_kwargs"] or {})
    return Facts(None, model_args, {"crop_mode": "center"})  # Its validation knows no other crop.
