"""Whether a converted model still computes what the original does."""

from typing import Any

from torch import Tensor

# float32: the largest error, relative to the largest output where that is above 1. Others: relative L2 error.
TOLERANCES = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.1, "int8": 0.25}
# On noise or a blank image a trained model's logits are nearly flat, but their rounding error is as large as ever.
FLAT_OUTPUT_RMS = 0.5


def as_list(outputs: Any) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def check_agreement(actual: Any, expected: Any, precision: str, what: str, least_rms: float = 1e-6) -> None:
    for got, wanted in zip(as_list(actual), as_list(expected), strict=True):
        got, wanted = got.double().cpu(), wanted.double().cpu()
        if got.shape != wanted.shape:
            raise RuntimeError(f"{what} gives shape {tuple(got.shape)}, and the original {tuple(wanted.shape)}")
        if precision == "float32":
            error = (got - wanted).abs().max() / wanted.abs().max().clamp(min=1)
        else:
            error = (got - wanted).norm() / wanted.norm().clamp(min=least_rms * wanted.numel() ** 0.5)
        if not error <= TOLERANCES[precision]:
            raise RuntimeError(
                f"{what} disagrees with the original: its error is {error:.2g}, "
                f"and {precision} allows {TOLERANCES[precision]}"
            )
