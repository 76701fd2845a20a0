"""Reads a weight file without running anything in it, and without taking more memory than its size warrants."""

import argparse
import json
import os
import pickle
import re
import threading
import warnings
import zipfile
import zlib
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from . import description, torchscript
from .checkpoint import Checkpoint, CheckpointError, Tensors, blaming
from .unwrap import unwrap

CHECKSUM_KEY = "timm_cat_crc32"
# Real weights barely compress, and barely share storage.
MAX_EXPANSION = 16
INDEX_SUFFIX = ".index.json"


class _Ignored:
    """Stands in for the NumPy values and paths in training metadata, which nothing here reads."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_NUMPY_NAMES = ["ndarray", "dtype"] + [
    f"{c}.multiarray.{f}" for c in ("core", "_core") for f in ("scalar", "_reconstruct")
]
_LIGHTNING_MODULES = ("lightning.fabric.utilities.data", "lightning_fabric.utilities.data")
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    (OrderedDict, "yacs.config.CfgNode"),
    *((OrderedDict, f"{module}.AttributeDict") for module in _LIGHTNING_MODULES),
    *((_Ignored, f"numpy.{name}") for name in _NUMPY_NAMES),
    *((_Ignored, f"{module}.{kind}Path") for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
]
_SAFE_GLOBALS_LOCK = threading.Lock()


def checksum(tensors: Tensors) -> str:
    """Safetensors has no checksum of its own."""
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, zlib.crc32(name.encode(), crc))
    return f"{crc:08x}"


def _read_safetensors(path: Path) -> Tensors:
    with safe_open(path, framework="pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}
        metadata = file.metadata() or {}
    if metadata.get(CHECKSUM_KEY) and checksum(tensors) != metadata[CHECKSUM_KEY]:
        raise ValueError("the tensors do not match their checksum")
    return description.attach(tensors, metadata)


def _check_archive(path: Path) -> bool:
    """Returns whether the archive can be memory-mapped. torch.load does not verify its checksums."""
    with zipfile.ZipFile(path) as archive:
        records = archive.infolist()
        if sum(record.file_size for record in records) > MAX_EXPANSION * path.stat().st_size:
            raise CheckpointError(f"{path}: it claims to unpack to over {MAX_EXPANSION} times its size")
        # All are zero where torch was told not to compute them.
        if any(record.CRC for record in records) and (damaged := archive.testzip()):
            raise ValueError(f"{damaged} does not match its checksum")
    return all(record.compress_type == zipfile.ZIP_STORED for record in records)


def _read_pickle(path: Path, is_archive: bool) -> Any:
    mmap = is_archive and _check_archive(path)
    if is_archive and torchscript.matches(path):
        return torchscript.read_tensors(path)
    with _SAFE_GLOBALS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # On exit torch removes what the block lists, even if the user had allowed it before.
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([entry for entry in _SAFE_GLOBALS if entry not in allowed]):
            try:
                return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
            except pickle.UnpicklingError as error:
                # torch's message advises loading the file unsafely.
                if name := re.search(r"GLOBAL (\S+)", str(error)):
                    raise CheckpointError(
                        f"{path}: refused, as its pickle could run code ({name[1]}). "
                        "Only tensors and plain values are read: save the state dict by itself"
                    ) from None
                raise ValueError("its pickle holds more than tensors and plain values") from None


def _read_contents(path: Path) -> Any:
    with path.open("rb") as file:
        head = file.read(256)
    is_safetensors = head[8:9] == b"{" and head[4:8] == bytes(4)
    if is_safetensors or head.startswith((b"PK\x03\x04", b"\x80")):
        try:
            return _read_safetensors(path) if is_safetensors else _read_pickle(path, head.startswith(b"PK"))
        except CheckpointError:
            raise
        except Exception as error:  # Damaged bytes can make these parsers raise anything.
            raise CheckpointError(f"{path}: the file is truncated or damaged ({error})") from error
    if not head:
        cause = "the file is empty"
    elif head.startswith(b"version https://git-lfs"):
        cause = "this is a Git LFS pointer, not the weights. Run `git lfs pull`"
    elif head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        cause = "this is an HTML page, not the weights. The download probably failed"
    else:
        cause = "this is neither a PyTorch checkpoint nor a safetensors file"
    raise CheckpointError(f"{path}: {cause}")


def shard_names(index: Path) -> list[str]:
    with blaming(str(index)):
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if strays := [name for name in names if Path(name).name != name]:
            raise ValueError(f"it names a shard outside its folder: {strays[0]}")
    return names


def _read_shards(shards: list[Path]) -> Tensors:
    tensors: Tensors = {}
    for shard in shards:
        if not shard.is_file():
            raise CheckpointError(f"{shard}: this shard is missing")
        with blaming(str(shard)):
            part = _read_contents(shard)
            if repeated := part.keys() & tensors.keys():
                raise ValueError(f"another shard holds {min(repeated)} too")
        tensors |= part
    return tensors


def read_checkpoint(path: str | os.PathLike[str], use_ema: bool | None = None, key: str | None = None) -> Checkpoint:
    """`path` is a weight file, or the index of several."""
    path = Path(path)
    is_index = path.name.endswith(INDEX_SUFFIX)
    files = [path.with_name(name) for name in shard_names(path)] if is_index else [path]
    checkpoint = unwrap(_read_shards(files) if is_index else _read_contents(path), str(path), use_ema, key)
    # A tensor with a stride of zero can claim any shape.
    claimed = sum(tensor.numel() * tensor.element_size() for tensor in checkpoint.tensors.values())
    if claimed > MAX_EXPANSION * sum(file.stat().st_size for file in files):
        raise CheckpointError(f"{path}: its tensors claim {claimed:,} bytes, far more than the file holds")
    return checkpoint
