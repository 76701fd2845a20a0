"""What a weight file holds, once read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

Tensors = dict[str, Tensor]


class CheckpointError(RuntimeError, ValueError):
    """Weights that cannot be read, or that do not fit the model. The message names the source and the cause."""


@dataclass
class Checkpoint:
    tensors: Tensors
    source: str
    train_args: dict[str, Any] = field(default_factory=dict)  # From timm's train.py.
    authors_config: dict[str, Any] = field(default_factory=dict)
    img_size: Any = None  # The size that the position table was made for, where its shape does not tell.


@contextmanager
def blaming(source: str) -> Iterator[None]:
    """Reports whatever goes wrong with a file's contents as a fault of that file."""
    try:
        yield
    except CheckpointError:
        raise
    except KeyError as error:
        raise CheckpointError(f"{source}: {error.args[0]!r} is missing") from error
    except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError, AssertionError, RuntimeError) as error:
        raise CheckpointError(f"{source}: {error}") from error


def listed(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def shape_of(tensors: Tensors, name: str, rank: int) -> tuple[int, ...]:
    shape = tuple(tensors[name].shape)
    if len(shape) != rank:
        raise ValueError(f"wrong shape: {name} is {shape}, where {rank} dimensions are expected")
    return shape


def count_indices(tensors: Tensors, prefix: str) -> int:
    """How many numbered children `prefix` has, going by the highest number."""
    children = (name[len(prefix) :].partition(".")[0] for name in tensors if name.startswith(prefix))
    return max((int(child) + 1 for child in children if child.isdigit()), default=0)
