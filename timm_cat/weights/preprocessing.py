"""How a model wants its images prepared."""

from typing import Any

from timm.models import PretrainedCfg

from ..layers.options import check_choice, pair, spread

PREPROCESSING_KEYS = ("input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")
_INTERPOLATIONS = ("bicubic", "bilinear", "nearest", "lanczos", "box", "hamming")


def checked_preprocessing(cfg: dict[str, Any], channels: int) -> dict[str, Any]:
    """A pretrained cfg's preprocessing, complete and for this many channels, as `create_transform` takes it."""
    cfg = {key: cfg.get(key, getattr(PretrainedCfg, key)) for key in PREPROCESSING_KEYS}
    cfg["input_size"] = (channels, *pair("input_size", cfg["input_size"][-2:]))
    for key in ("mean", "std"):
        values = cfg[key]
        if isinstance(values, list | tuple) and len(values) != channels:
            values = sum(values) / len(values)  # As timm's data loader does.
        cfg[key] = tuple(float(value) for value in spread(key, values, channels))
    if not (0.1 <= cfg["crop_pct"] <= 10 and all(value > 0 for value in cfg["std"])):
        raise ValueError(f"crop_pct must be from 0.1 to 10 and std positive, got {cfg['crop_pct']} and {cfg['std']}")
    check_choice("crop_mode", cfg["crop_mode"], ("center", "squash", "border"))
    check_choice("interpolation", cfg["interpolation"], _INTERPOLATIONS)
    return cfg


def whole_model(model: Any) -> Any:
    """The model itself, or the one inside a `features_only` wrapper."""
    return getattr(model, "model", model)


def current_cfg(model: Any) -> dict[str, Any]:
    """The pretrained cfg, with the size of the last `set_input_size`."""
    size = getattr(whole_model(model), "_resized_input", None)
    return getattr(model, "pretrained_cfg", {}) | ({"input_size": size} if size else {})


def data_config(model: Any) -> dict[str, Any]:
    """Unlike timm's `resolve_model_data_config`, this follows `in_chans`."""
    return checked_preprocessing(current_cfg(model), whole_model(model).in_chans)
