"""Writing files so that no reader, and no crash, meets half of one."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = ".timm-cat-partial-"


def _remove_abandoned(parent: Path) -> None:
    """A killed process leaves its staging folder behind, but not its lock on it."""
    for lock in parent.glob(f"{_PREFIX}*/lock"):
        with suppress(OSError), FileLock(lock, timeout=0):
            if (lock.parent / "locked").exists():
                shutil.rmtree(lock.parent)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a path to build `target` at, on the same file system. The caller moves it into place."""
    target = target.absolute()
    parent = target if target.is_dir() else target.parent
    parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as staging, FileLock(Path(staging, "lock")):
        Path(staging, "locked").touch()
        yield Path(staging, f"new{target.suffix}")


def refuse_to_overwrite(target: Path) -> None:
    taken = any(not path.name.startswith(_PREFIX) for path in target.iterdir()) if target.is_dir() else target.exists()
    if taken:
        raise FileExistsError(f"{target} exists. Pass --force (force=True) to overwrite it")
