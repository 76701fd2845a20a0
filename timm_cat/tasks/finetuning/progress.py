"""What a stopped run needs to go on, kept in its output folder until the model is there."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from ...files import PREFIX, place, staged

_WAIT_SECONDS = 10  # A killed run's data workers hold its lock until they notice.


class Progress:
    def __init__(self, folder: Path, job: dict[str, Any]) -> None:
        self.path = folder / "state.pth"
        self.job = job

    def save(self, updates: int, parts: dict[str, Any]) -> None:
        with staged(self.path) as new:
            torch.save({"job": self.job, "updates": updates} | {k: part.state_dict() for k, part in parts.items()}, new)
            place(new, self.path, force=True)

    def restore(self, parts: dict[str, Any], force: bool) -> int | None:
        """The number of updates done, if this job was begun before."""
        if not self.path.exists():
            return None
        state = torch.load(self.path, map_location="cpu", weights_only=True)
        if differences := [key for key, value in self.job.items() if state["job"].get(key) != value]:
            if force:
                return None
            raise FileExistsError(
                f"{self.path.parents[1]} holds an unfinished run that differs in its {', '.join(differences)}. "
                "Repeat that command to finish it, or pass --force (force=True) to start again"
            )
        for key, part in parts.items():
            part.load_state_dict(state[key])
        return state["updates"]


@contextmanager
def progress_in(out: Path, job: dict[str, Any]) -> Iterator[Progress]:
    folder = out / f"{PREFIX}finetune"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "running").acquire(_WAIT_SECONDS)
    except Timeout:
        raise FileExistsError(f"Another run is training into {out}") from None
    with lock:
        yield Progress(folder, job)
    with suppress(OSError):
        shutil.rmtree(folder)
