"""Traced graphs on disk, named by everything that went into them."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..files import place, staged
from ..shortcuts import private

MAX_CACHE_BYTES = 2 << 30
_DIGEST_BYTES = 32
_KNOWN_LIBRARIES = ("torch.nn.", "timm.", "timm_cat.", "einops.")
_NOT_IN_THE_GRAPH = ("feature_info", "pretrained_cfg", "default_cfg", "pretrained_model_args")


def cache_folder() -> Path:
    return Path(os.environ.get("TIMM_CAT_CACHE") or Path(torch.hub.get_dir(), "timm_cat"))


def settings_of(model: nn.Module) -> list[Any] | None:
    """Each module's class and attributes, or None where they would not tell all that the model does."""
    settings: list[Any] = []
    for module in model.modules():
        kind, public = type(module), {name: value for name, value in vars(module).items() if name[0] != "_"}
        code = getattr(kind.forward, "__globals__", {}).get("__name__", "")
        is_ours = all(name.startswith(_KNOWN_LIBRARIES) for name in (kind.__module__, code))
        if not (is_ours and private.AVAILABLE and private.is_untouched(module)) or any(map(callable, public.values())):
            return None
        values = {name: value for name, value in public.items() if name not in _NOT_IN_THE_GRAPH}
        settings.append((kind, {name: v.tolist() if isinstance(v, Tensor) else v for name, v in values.items()}))
    return settings


def fingerprint(tensors: Iterable[Tensor], *facts: Any) -> str:
    """Covers this package's source and the tracing libraries' versions too."""
    digest = hashlib.sha256(repr((facts, [version(name) for name in ("torch", "timm", "onnxscript")])).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    for tensor in tensors:
        digest.update(repr((tensor.shape, tensor.dtype)).encode())
        digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _evict(folder: Path) -> None:
    kept = 0
    for path in sorted(folder.glob("*.graph"), key=os.path.getmtime, reverse=True):
        kept += path.stat().st_size
        if kept > MAX_CACHE_BYTES:
            path.unlink()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """An entry is its own SHA-256, then the graph, so a damaged one is rebuilt."""
    path = cache_folder() / f"{key}.graph"
    with suppress(OSError), path.open("rb") as file:
        digest, graph = file.read(_DIGEST_BYTES), file.read()
        if digest == hashlib.sha256(graph).digest():
            with suppress(OSError):
                path.touch()
            return graph
    graph = build()
    try:
        with staged(path) as new:
            new.write_bytes(hashlib.sha256(graph).digest() + graph)
            place(new, path, force=True)
        _evict(path.parent)
    except OSError as error:
        logging.getLogger("timm_cat").warning("The optimized model could not be cached: %s", error)
    return graph
