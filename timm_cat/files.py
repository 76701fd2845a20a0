"""Writing files so that no reader, and no crash, meets half of one."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

PREFIX = ".timm-cat-partial-"


def _remove_abandoned(parent: Path) -> None:
    """A killed process leaves its staging folder behind, but not its lock on it."""
    for lock in parent.glob(f"{PREFIX}*/lock"):
        with suppress(OSError), FileLock(lock, timeout=0):
            if (lock.parent / "locked").exists():
                shutil.rmtree(lock.parent)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a path to build `target` at, on the same file system. `place` then moves it."""
    target = target.absolute()
    parent = target if target.is_dir() else target.parent
    parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(parent)
    with tempfile.TemporaryDirectory(prefix=PREFIX, dir=parent) as staging, FileLock(Path(staging, "lock")):
        Path(staging, "locked").touch()
        yield Path(staging, f"new{target.suffix}")


def already_exists(target: Path) -> FileExistsError:
    return FileExistsError(f"{target} exists. Pass --force (force=True) to overwrite it")


def refuse_to_overwrite(target: Path) -> None:
    if any(not path.name.startswith(PREFIX) for path in target.iterdir()) if target.is_dir() else target.exists():
        raise already_exists(target)


def check_output_file(target: Path, force: bool, suffix: str | None = None) -> None:
    """Before the work, so that it is not wasted. `place` checks again."""
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder: name the file to write")
    if suffix and target.suffix.lower() != suffix:
        raise ValueError(f"This writes a {suffix[1:].upper()} file, so name it *{suffix}, not {target}")
    if not force:
        refuse_to_overwrite(target)


def place(new: Path, target: Path, force: bool) -> None:
    """Moves a finished file. Without `force`, of several writers to one name only the first succeeds."""
    try:
        if not force:
            try:
                return os.link(new, target)
            except OSError:  # Not every file system has links. Where the name is taken, this fails too.
                target.touch(exist_ok=False)
    except FileExistsError:
        raise already_exists(target) from None
    new.replace(target)
