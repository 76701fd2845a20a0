"""Whether a converted model still computes what the original does."""

from typing import Any

import torch
from torch import Tensor

# float32: the largest error, relative to the largest output where that is above 1. Others: relative L2 error.
TOLERANCES = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.1, "int8": 0.25}
# On noise or a blank image a trained model's logits are nearly flat, but their rounding error is as large as ever.
FLAT_OUTPUT_RMS = 0.5


def as_list(outputs: Any) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


class Disagreement(RuntimeError):
    pass


def largest_error(actual: Any, expected: Any, precision: str, least_rms: float = 1e-6) -> float:
    errors = []
    for got, wanted in zip(as_list(actual), as_list(expected), strict=True):
        got, wanted = got.detach().cpu().double(), wanted.detach().cpu().double()  # Apple's GPUs have no float64.
        if got.shape != wanted.shape:
            raise RuntimeError(f"The outputs' shape is {tuple(got.shape)}, and the original's {tuple(wanted.shape)}")
        if precision == "float32":
            errors.append((got - wanted).abs().max() / wanted.abs().max().clamp(min=1))
        else:
            errors.append((got - wanted).norm() / wanted.norm().clamp(min=least_rms * wanted.numel() ** 0.5))
    return float(torch.stack(errors).max())


def check_agreement(
    actual: Any, expected: Any, precision: str, what: str, least_rms: float = 1e-6, rounding: float = 0.0
) -> None:
    """`rounding` is an error that the original has itself, under the user's settings."""
    error, allowed = largest_error(actual, expected, precision, least_rms), max(TOLERANCES[precision], rounding)
    if not error <= allowed:
        raise Disagreement(
            f"{what} disagrees with the original: its error is {error:.2g}, and {precision} allows {allowed:.2g}"
        )
