"""Pooled features of image files."""

import os
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from ..engines.modes import evaluating
from ..files import check_output_file, place, staged
from .images import Photo, batches


def _pooled(model: Any, images: Tensor) -> Tensor:
    if not hasattr(model, "forward_head"):  # A `features_only` wrapper.
        return model(images)[-1].mean(dim=(2, 3))
    features = model.forward_head(model.forward_features(images), pre_logits=True)
    if model.global_pool:
        return features
    return features.mean(dim=(2, 3) if features.dim() == 4 else 1)


@torch.no_grad()
def pooled_features(model: Any, paths: Sequence[str], batch_size: int = 16) -> Iterator[tuple[list[Photo], Tensor]]:
    """Each batch of photos, with a row for each readable one."""
    with evaluating(model):
        for photos, images in batches(model, paths, batch_size):
            features = torch.empty(0, 0) if images is None else _pooled(model, images).float().cpu()
            if not features.isfinite().all():
                raise RuntimeError("The model's outputs are not finite")
            yield photos, features


def _begin_array(archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    member = archive.open(f"{name}.npy", "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    return member


def embed(
    model: Any,
    paths: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    batch_size: int = 16,
    force: bool = False,
) -> dict[str, str]:
    """Writes `files` and `features` to an .npz file. Returns the files that could not be read, with the reasons.

    The rows go through a file, as `numpy.savez` would need them all in memory.
    """
    target = Path(out)
    check_output_file(target, force, ".npz")
    files, width = [], 0
    unreadable: dict[str, str] = {}
    with staged(target) as new, new.with_name("rows").open("w+b") as rows:
        for photos, features in pooled_features(model, [os.fspath(path) for path in paths], batch_size):
            files += [photo.path for photo in photos if not photo.error]
            unreadable |= {photo.path: photo.error for photo in photos if photo.error}
            width = features.shape[1] or width
            rows.write(features.numpy().astype("<f4").tobytes())
        if not files:
            raise ValueError(
                f"None of the photos can be read{''.join(f': {p}: {e}' for p, e in [*unreadable.items()][:1])}"
            )
        rows.seek(0)
        text = f"<U{max(map(len, files))}"
        with zipfile.ZipFile(new, "w") as archive:
            with _begin_array(archive, "files", text, (len(files),)) as member:
                for name in files:
                    member.write(np.array(name, text).tobytes())
            with _begin_array(archive, "features", "<f4", (len(files), width)) as member:
                shutil.copyfileobj(rows, member)
        place(new, target, force)
    return unreadable
