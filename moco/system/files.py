"""Where and how to write: whole or not at all, one writer at a time, and never over a user's file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from moco.errors import MocoError

_LOCK_PATIENCE = 3.0  # seconds; a writer that was just told to stop may still be saving


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Write `path` whole or not at all: an earlier version stays until the new one is on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise MocoError(f"Cannot write {path}: {error.strerror}. What was saved before is intact.") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


@contextmanager
def exclusive(folder: Path, patience: float = _LOCK_PATIENCE) -> Iterator[None]:
    """Be the only writer. The system drops the lock when its holder dies.

    Where there is no flock, the lock is a marker file, which a holder killed on another machine leaves behind.
    """
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / ".lock"
    try:
        held = FileLock(path).acquire(timeout=patience)
    except Timeout as error:
        raise MocoError(
            f"Another command is writing to {folder}. Wait for it, or choose another `out`. "
            f"If none is running on any machine, remove {path}."
        ) from error
    except OSError as error:
        raise MocoError(
            f"Cannot lock {path}: {error.strerror}. Choose an `out` that you can write to, on a file system with locks."
        ) from error
    with held:
        yield


def require_new(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise MocoError(f"{path} exists already. Remove it, or choose another name.")
        if not path.parent.is_dir():
            raise MocoError(f"The folder {path.parent} does not exist.")


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moco"
    folder.mkdir(parents=True, exist_ok=True)
    return folder
