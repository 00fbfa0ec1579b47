"""Writes that survive a kill, and downloads that happen once."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from moco.errors import MocoError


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
