"""The tensors of a TorchScript archive. `torch.jit.load` would run the code in it."""

import pickle
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .checkpoint import Tensors

_DTYPES = {
    **{"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"Long": torch.int64, "Int": torch.int32, "Char": torch.int8, "Byte": torch.uint8, "Bool": torch.bool},
}


class _Inert:
    """Stands for every class and function that the pickle names, and only keeps a module's attributes."""

    attributes: Any = None

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.attributes = state


def _tensor(storage: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *rest: Any) -> Tensor:
    return storage.as_strided(size, stride, offset)


def _walk(module: _Inert, prefix: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if id(module) not in seen and isinstance(module.attributes, dict):
        seen.add(id(module))
        for name, value in module.attributes.items():
            if isinstance(value, Tensor):
                yield prefix + name, value
            elif isinstance(value, _Inert):
                yield from _walk(value, f"{prefix}{name}.", seen)


def matches(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def read_tensors(path: Path) -> Tensors:
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]

        @cache
        def record(key: str) -> Tensor:
            data = bytearray(archive.read(f"{root}/data/{key}"))
            return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)

        # The unpickler in C refuses the lists that TorchScript passes where it expects tuples.
        class Reader(pickle._Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                if module == "torch" and name.endswith("Storage"):
                    return _DTYPES[name.removesuffix("Storage")]
                # New objects each time, as a pickle can set attributes on whatever it names.
                return (lambda *args: _tensor(*args)) if name == "_rebuild_tensor_v2" else type(name, (_Inert,), {})

            def persistent_load(self, saved_id: Any) -> Tensor:
                return record(saved_id[2]).view(saved_id[1])

        return dict(_walk(Reader(archive.open(f"{root}/data.pkl")).load(), "", set()))
