"""Every layout of tensors that loads, in one table."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from . import distilled, official, selection, swin, timm_vit, vit_pytorch
from .architecture import read_cat, read_vit
from .checkpoint import Checkpoint, Tensors, listed


def _as_saved(checkpoint: Checkpoint, args: dict[str, Any]) -> Tensors:
    return checkpoint.tensors


class Format(NamedTuple):
    family: str  # How the names of the models that take it begin.
    matches: Callable[[Tensors], bool]
    # To our names, given what is known of the model's arguments.
    convert: Callable[[Checkpoint, dict[str, Any]], Tensors] = _as_saved
    # Reads the architecture from the converted shapes. Without it, the caller must name a model.
    read_args: Callable[[Tensors, dict[str, Any]], dict[str, Any]] | None = None
    stated_args: Callable[[Checkpoint], dict[str, Any]] = lambda checkpoint: {}
    preprocessing: dict[str, Any] = {}  # noqa: RUF012
    # Adds what the model has and the source never had.
    complete: Callable[[Tensors, Tensors], None] | None = None
    name: str | None = None  # The one pretrained model and tag that it is for.

    @property
    def is_ours(self) -> bool:
        return self.convert is _as_saved


AUTHORS = Format("cat", official.matches, official.convert, read_cat, official.stated_args, official.PREPROCESSING)
_SWIN = Format("cat", swin.matches, swin.convert, preprocessing=swin.PREPROCESSING, complete=swin.complete)
FORMATS = (
    AUTHORS,
    *(
        _SWIN._replace(
            convert=partial(distilled.convert, variant), complete=distilled.complete, name=f"{variant}.{distilled.TAG}"
        )
        for variant in distilled.SOURCES
    ),
    _SWIN._replace(convert=selection.convert, name=f"cat_tiny.{selection.TAG}"),
    _SWIN,
    Format("vit", timm_vit.matches, timm_vit.convert),
    Format("vit", vit_pytorch.matches, vit_pytorch.convert, read_vit, vit_pytorch.stated_args),
    Format("cat", lambda tensors: any(".cpsa.attn." in name for name in tensors), read_args=read_cat),
    Format("vit", lambda tensors: "blocks.0.attn.qkv.weight" in tensors, read_args=read_vit),
)


def recognise(tensors: Tensors, name: str | None = None) -> Format | None:
    return next((format for format in FORMATS if format.name in (None, name) and format.matches(tensors)), None)


def another_architecture(tensors: Tensors, expected: str = "CAT or the classic ViT") -> ValueError:
    return ValueError(f"it holds another architecture than {expected} (tensors: {listed(tensors)})")
