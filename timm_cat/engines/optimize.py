"""`optimize`: the fastest inference module that this machine can make of a model."""

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.options import check_choice
from .accelerator import fastest
from .agreement import FLAT_OUTPUT_RMS, TOLERANCES, Disagreement, as_list, check_agreement, largest_error
from .cpu_engines import AnySize, engine_at_size
from .extras import check_extra, missing

MAX_CALIBRATION_IMAGES = 256
_logger = logging.getLogger("timm_cat")


def _refuse_new_weights(*args: Any) -> None:
    raise RuntimeError("An optimized module's weights are fixed: load them into the model, and optimize that again")


class Optimized(nn.Module):
    """Takes what the model takes and returns float32."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, returns_tensor: bool) -> None:
        super().__init__()
        self.model = model.to(dtype)
        self.dtype = dtype
        self.returns_tensor = returns_tensor
        self.engines: dict[tuple[int, ...], Callable[[Tensor], Any]] = {}
        self.other_sizes: Callable[[Tensor], Any] | None = None
        for name in ("pretrained_cfg", "num_classes", "feature_info"):
            if hasattr(model, name):
                setattr(self, name, getattr(model, name))
        self.register_load_state_dict_pre_hook(_refuse_new_weights)
        self.eval()

    def train(self, mode: bool = True) -> "Optimized":
        if mode:
            raise RuntimeError("An optimized module is for inference: train the original model")
        return super().train(False)

    @torch.no_grad()
    def forward(self, x: Tensor) -> Any:
        floating = x.is_floating_point()
        engine = self.engines.get(tuple(x.shape[1:]), self.other_sizes) if floating and x.numel() else None
        run = engine or self.model  # The model answers an empty batch, and says what is wrong with a bad one.
        outputs = [output.float() for output in as_list(run(x.to(self.dtype) if floating else x))]
        return outputs[0] if self.returns_tensor else outputs


def inference_copy(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).float().eval().requires_grad_(False)


def calibration_images(calibration: Iterable[Any] | None) -> list[Tensor]:
    """The first images, one by one. A data loader's (images, labels) pairs will do."""
    images: list[Tensor] = []
    for batch in () if calibration is None else calibration:
        batch = batch[0] if isinstance(batch, list | tuple) else batch
        if not isinstance(batch, Tensor) or batch.dim() != 4 or not batch.is_floating_point():
            raise ValueError("calibration must yield floating-point batches of shape (batch, channels, height, width)")
        images += batch.detach().float().cpu().split(1)
        if len(images) >= MAX_CALIBRATION_IMAGES:
            break
    if calibration is not None and not images:
        raise ValueError("calibration yielded no images")
    return images[:MAX_CALIBRATION_IMAGES]


def _on_cpu(
    model: nn.Module, examples: list[Tensor], precision: str, calibration: Any, returns_tensor: bool
) -> Optimized:
    if precision != "int8" and missing("openvino"):
        _logger.warning("optimize is running the model eagerly: the `openvino` extra is faster")
        return Optimized(model, getattr(torch, precision), returns_tensor)
    check_extra("openvino")
    images = calibration_images(calibration) if precision == "int8" else []
    optimized = Optimized(model, torch.float32, returns_tensor)
    for example in examples:
        optimized.engines[tuple(example.shape[1:])] = engine_at_size(model, example.shape[1:], precision, images)
    optimized.other_sizes = AnySize(model, examples[0].shape[1], precision, images)
    return optimized


def _on_accelerator(model: nn.Module, examples: list[Tensor], precision: str, returns_tensor: bool) -> Optimized:
    if precision == "int8":
        raise ValueError(f"int8 runs on the CPU only: on {examples[0].device.type}, use bfloat16 or float16")
    optimized = Optimized(model, getattr(torch, precision), returns_tensor)
    if examples[0].is_cuda:
        run = fastest(model, [example.to(optimized.dtype) for example in examples])
        optimized.engines.update({tuple(example.shape[1:]): run for example in examples})
    return optimized


def _own_rounding(model: nn.Module, images: Tensor) -> float:
    """How far two correct float32 results may lie apart here. With TF32, which train.py turns on, it is over 1e-4."""
    model = inference_copy(model)
    rounded = model(images.float())
    exact = model.cpu().double()(images.cpu().double())
    return 4 * largest_error(rounded, exact, "float32")  # Both results round, and a whole batch has worse cases.


@torch.no_grad()
def optimize(
    model: nn.Module,
    example: Tensor | Sequence[Tensor],
    precision: str = "float32",
    calibration: Iterable[Any] | None = None,
) -> Optimized:
    """Returns a fast inference module, checked against `model` on `example`, and leaves `model` alone.

    Args:
        model: A CAT or classic ViT, or its `features_only` form.
        example: A batch at the image size to be made fast, or a list with one batch for each such size.
        precision: "float32", "bfloat16", "float16" or "int8".
        calibration: Batches of typical images, with which int8 is faster for the same accuracy.
    """
    check_choice("precision", precision, list(TOLERANCES))
    examples = as_list(example)
    if not examples or not all(
        isinstance(batch, Tensor) and batch.is_floating_point() and batch.numel() for batch in examples
    ):
        raise ValueError("example must be a floating-point batch of at least one image")
    original, model = model, inference_copy(model)
    expected = [model(batch.float()) for batch in examples]
    returns_tensor = isinstance(expected[0], Tensor)
    if examples[0].is_cpu:
        optimized = _on_cpu(model, examples, precision, calibration, returns_tensor)
    else:
        optimized = _on_accelerator(model, examples, precision, returns_tensor)
    for batch, outputs in zip(examples, expected, strict=True):
        check = partial(check_agreement, optimized(batch), outputs, precision, "The optimized model", FLAT_OUTPUT_RMS)
        try:
            check()
        except Disagreement:
            if precision != "float32":
                raise
            check(rounding=_own_rounding(original, batch[:2]))
    return optimized
