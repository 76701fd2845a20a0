"""What both families add to a module: state dicts that describe themselves, and foreign ones that load."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import timm
from PIL import Image
from torch import nn

from ..layers.options import check_choice, pair
from ..loading.build import announce
from ..weights import description
from ..weights.architecture import read_sizes
from ..weights.checkpoint import Tensors, blaming
from ..weights.fit import fit
from ..weights.formats import another_architecture, recognise
from ..weights.unwrap import unwrap

# What timm's models need to be told before they take any size. Ours always do.
_ANY_SIZE = ("dynamic_img_size", "dynamic_img_pad", "strict_img_size")


def _convert_foreign(model: Any, state: Tensors, prefix: str, *rest: Any) -> None:
    """Lets `load_state_dict`, and so timm's `checkpoint_path=`, take the formats that we can convert."""
    own = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
    format = recognise(own)
    if format is None or format.is_ours:
        return
    checkpoint = unwrap(own, "the state dict")
    with blaming(checkpoint.source):
        if not model.default_variant.startswith(format.family):
            raise another_architecture(own, type(model).__name__)
        stem = model.patch_embed
        args = {"img_size": stem.img_size, "patch_size": stem.patch_size, "global_pool": model.global_pool}
        tensors = format.convert(checkpoint, {"num_heads": 1} | args)
        trained_size = read_sizes(tensors, [stem.img_size]).get("img_size")
        adaptable = ("img_size", "patch_size", "in_chans", "stage_norms")
        tensors = fit(tensors, format, model, adaptable, trained_size, keep_head=model.num_classes > 0)
    announce(checkpoint.source, format.complete is not None)
    for name in own:
        del state[prefix + name]
    state.update({prefix + name: tensor for name, tensor in tensors.items()})
    getattr(model, "pretrained_cfg", {}).update(format.preprocessing)


class DescribedModel(nn.Module):
    """`scores` and `input_img_mode` change nothing in `forward`: they say how its outputs and inputs are meant."""

    default_variant: str  # The registered model that the constructor's defaults make.

    def record_args(self, **args: Any) -> None:
        """Keeps the constructor arguments current where timm's Hub export, and ours, read them."""
        self._model_args: dict[str, Any] = getattr(self, "_model_args", {}) | args
        if "img_size" in args and hasattr(self, "pretrained_cfg"):
            size = pair("img_size", args["img_size"])
            self._traits: dict[str, Any] = getattr(self, "_traits", {}) | {"img_size": size}
            self._resized_input = (self.in_chans, *size)
            if not hasattr(timm.models, "get_model_traits"):  # With them, timm keeps the cfg as its source gave it.
                vars(self)["pretrained_cfg"]["input_size"] = self._resized_input

    def set_meaning(self, **meaning: str | None) -> None:
        choices = {"scores": ("softmax", "sigmoid"), "input_img_mode": ("auto", *Image.MODES)}
        for name, value in meaning.items():
            self._model_args.pop(name, None)
            if value is not None:
                check_choice(name, value, choices[name])
                self._model_args[name] = value
            setattr(self, name, value)

    def forget_classes(self) -> None:
        for key in description.LABEL_KEYS:
            getattr(self, "pretrained_cfg", {}).pop(key, None)
        self.set_meaning(scores=None)


def described(constructor: Callable[..., None]) -> Callable[..., None]:
    """Records a `DescribedModel`'s arguments, and takes the keywords that are not about the architecture."""
    signature = inspect.signature(constructor)

    @wraps(constructor)
    def construct(model: DescribedModel, *args: Any, **kwargs: Any) -> None:
        meaning = {name: kwargs.pop(name, None) for name in ("scores", "input_img_mode")}
        kwargs = {name: value for name, value in kwargs.items() if name not in _ANY_SIZE}
        output_stride = kwargs.pop("output_stride", None)
        constructor(model, *args, **kwargs)
        strides = [info["reduction"] for info in model.feature_info]  # type: ignore[union-attr]
        if output_stride not in (None, strides[-1]):
            raise ValueError(
                f"output_stride={output_stride} needs dilated convolutions, and attention has nothing like them: this "
                f"model's last stride is {strides[-1]}. Use a decoder that reads all the feature maps, such as an FPN"
            )
        given = signature.bind(model, *args, **kwargs).arguments
        model.record_args(**{name: value for name, value in given.items() if name not in ("self", "device", "dtype")})
        model.set_meaning(**meaning)
        model.register_state_dict_post_hook(description.write)
        model.register_load_state_dict_pre_hook(_convert_foreign)

    return construct
