"""Checks of constructor arguments, with errors that name the argument."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

MAX_IMG_SIZE = 4096
MAX_CHANNELS = 4096
MAX_DEPTH = 256
MAX_WINDOW = 64


def integer(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= (most or int(value)):
        return int(value)
    limits = f"from {least} to {most}" if most else f"of at least {least}"
    raise ValueError(f"{name} must be an integer {limits}, got {value!r}")


def spread(name: str, value: Any, count: int) -> tuple[Any, ...]:
    """One value for each of `count` places, from one for all or one for each."""
    values = tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else (value,) * count
    if len(values) != count:
        raise ValueError(f"{name} must be one value or {count} values, got {value!r}")
    return values


def pair(name: str, value: Any, most: int = MAX_IMG_SIZE) -> tuple[int, int]:
    height, width = (integer(name, side, most=most) for side in spread(name, value, 2))
    return height, width


def check_rates(**rates: Any) -> None:
    for name, rate in rates.items():
        if not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
            raise ValueError(f"{name} must be a number from 0 to 1, got {rate!r}")


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def mlp_width(dim: int, mlp_ratio: Any) -> int:
    if not isinstance(mlp_ratio, Real) or not 1 <= dim * float(mlp_ratio) < float("inf"):
        raise ValueError(f"mlp_ratio must be a positive number, got {mlp_ratio!r}")
    # Rounds down as timm and the authors do, but not where the product is whole and float error leaves it short.
    return int(dim * float(mlp_ratio) + 1e-6)
