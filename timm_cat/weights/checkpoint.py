"""What a weight file holds, once read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

Tensors = dict[str, Tensor]
STEM = "patch_embed.proj.weight"


class CheckpointError(RuntimeError, ValueError):
    """Weights that cannot be read, or that do not fit the model. The message names the source and the cause."""


@dataclass
class Facts:
    """What one witness says of a model: a name, a config, a checkpoint's description, a training run or the caller."""

    variant: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    cfg: dict[str, Any] = field(default_factory=dict)  # Fields of timm's pretrained cfg.

    def __or__(self, later: "Facts") -> "Facts":
        return Facts(later.variant or self.variant, self.args | later.args, self.cfg | later.cfg)


@dataclass
class Checkpoint:
    tensors: Tensors
    source: str
    description: Facts = field(default_factory=Facts)
    trainer_args: dict[str, Any] = field(default_factory=dict)  # The `args` of train.py, or of another script.
    authors_config: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # Choices made in reading, to be told once the model has loaded.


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
