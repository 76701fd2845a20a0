"""From a model to OpenVINO engines: one for a given image size, and one for all others."""

import copy
import logging
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..models import CAT, ClassicViT
from ..weights.preprocessing import whole_model
from .agreement import FLAT_OUTPUT_RMS, Disagreement, as_list, check_agreement
from .cache import cached, fingerprint, settings_of
from .convolution import convolve_
from .frozen import freeze_
from .int8 import Scheme, openvino_scheme
from .onnx_graph import free_size_example, to_onnx
from .openvino_engine import OpenVINOEngine, capabilities, precision_hint, refuse_after_fork
from .quantize import quantize_

# A smaller image is mostly padding, on which a ViT magnifies every rounding error.
_SMALLEST_SIDE = 32
_CHECKED_SIZES = ((161, 250), (_SMALLEST_SIDE, 47))


class _Recipe(NamedTuple):
    any_size: bool
    bfloat16: bool  # Whether floating point will run in it.
    int8: Scheme | None


def _noise(*shape: int) -> Tensor:
    return torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))


def _trace(model: nn.Module, image: Tensor, recipe: _Recipe, calibration: list[Tensor]) -> bytes:
    size = "for other sizes" if recipe.any_size else f"at {image.shape[2]}×{image.shape[3]}"
    print(f"timm-cat: tracing the model {size}; later runs reuse the result ...", file=sys.stderr, flush=True)
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        example = free_size_example(model, batch=1) if recipe.any_size else image.clone()
        model = copy.deepcopy(model)
        freeze_(model)
        if recipe.int8:
            quantize_(model, recipe.int8, image.shape[1:], calibration)
        if recipe.any_size:
            return to_onnx(model, example, dynamic_shapes=(dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC),))
        if recipe.bfloat16:
            convolve_(model)
        return to_onnx(model, example)


def _engine(
    model: nn.Module, probe: Tensor, precision: str, calibration: list[Tensor], any_size: bool
) -> OpenVINOEngine:
    bfloat16, settings = precision_hint(precision, capabilities()) == "bf16", settings_of(model)
    recipe = _Recipe(any_size, bfloat16, openvino_scheme(bfloat16) if precision == "int8" else None)
    trace = partial(_trace, model, probe, recipe, calibration)
    if settings is None:  # Nothing tells whether the user's own code is as it was.
        return OpenVINOEngine(trace(), precision)
    # The output on a fixed image stands for any helper that has been patched.
    contents = [*model.parameters(), *model.buffers(), *as_list(model(probe)), *calibration]
    key = fingerprint(contents, settings, probe.shape, recipe)
    return OpenVINOEngine(cached(key, trace), precision)


def engine_at_size(model: nn.Module, size: Sequence[int], precision: str, calibration: list[Tensor]) -> OpenVINOEngine:
    return _engine(model, _noise(*size), precision, calibration, any_size=False)


class AnySize:
    """Traces at its first call, as that takes long and most users never change the size."""

    _tracing = threading.Lock()  # torch's exporter has global state.

    def __init__(self, model: nn.Module, channels: int, precision: str, calibration: list[Tensor]) -> None:
        self._model, self._channels, self._precision, self._calibration = model, channels, precision, calibration
        self._run: Callable[[Tensor], Any] | None = None

    def _eager(self, cause: object) -> nn.Module:
        logging.getLogger("timm_cat").warning("Sizes other than optimize's examples run eagerly and slower. %s", cause)
        return self._model

    def _build(self) -> Callable[[Tensor], Any]:
        # A trace would keep just one side of any branch on the size in the user's own code.
        if settings_of(self._model) is None or not isinstance(whole_model(self._model), CAT | ClassicViT):
            return self._eager("The model has hooks or modules of your own: give an example of each size")
        probes = [_noise(self._channels, *size) for size in _CHECKED_SIZES]
        engine = _engine(self._model, probes[0], self._precision, self._calibration, any_size=True)
        try:
            for probe in probes:
                check_agreement(engine(probe), self._model(probe), self._precision, "Their engine", FLAT_OUTPUT_RMS)
        except Disagreement as error:
            return self._eager(error)
        return engine

    def __call__(self, images: Tensor) -> Any:
        if images.dim() != 4 or images.shape[1] != self._channels or min(images.shape[2:]) < _SMALLEST_SIDE:
            return self._model(images)
        refuse_after_fork()
        if self._run is None:
            with self._tracing, torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.no_grad():
                self._run = self._run or self._build()
                self._calibration = []
        return self._run(images)
