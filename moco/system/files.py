"""Where and how to write: whole or not at all, one writer at a time, and never over a user's file."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from moco.errors import MocoError

_LOCK_PATIENCE = 3.0  # seconds; a writer that was just told to stop may still be saving


class WriteError(MocoError):
    """The disk is full, or the folder is read-only."""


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
        raise WriteError(f"Cannot write {path}: {error.strerror}. What was saved before is intact.") from error
    finally:
        with suppress(OSError):  # on a read-only disk, even where there is no such file
            partial.unlink()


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
        if os.path.lexists(path):
            raise MocoError(f"{path} exists already. Remove it, or choose another name.")
        if not path.parent.is_dir():
            raise MocoError(f"The folder {path.parent} does not exist.")


class OwnFiles:
    """Outputs that are written again and again, in a folder that may also hold a user's files.

    A file is ours while it has the very content that we gave it, so one that the user has edited is theirs.
    `from_earlier_release` recognises what was written before we kept this record.
    """

    def __init__(self, folder: Path, from_earlier_release: Callable[[str, bytes], bool]) -> None:
        self.folder, self._from_earlier_release = folder, from_earlier_release
        self._record = folder / ".moco-written"  # lines of "digest name". Only appended to, so writers need no lock.

    def _digests(self, name: str) -> list[str]:
        lines = self._record.read_text("utf-8", "replace").splitlines() if self._record.is_file() else []
        return [line.partition(" ")[0] for line in lines if line.partition(" ")[2] == name]

    def is_ours(self, name: str) -> bool:
        path = self.folder / name
        if path.is_symlink() or not path.is_file():
            return False
        content, digests = path.read_bytes(), self._digests(name)
        return _digest(content) in digests if digests else self._from_earlier_release(name, content)

    def is_free(self, name: str) -> bool:
        path = self.folder / name
        if os.path.lexists(path.parent) and not path.parent.is_dir():
            return False
        return not os.path.lexists(path) or self.is_ours(name)

    def require_free(self, *names: str) -> None:
        for name in names:
            if not self.is_free(name):
                raise MocoError(
                    f"{self.folder / name} is in the way: moco did not write it, or it has been edited since. "
                    "Move it, or choose another `out`."
                )

    def write(self, name: str, content: bytes) -> None:
        self.require_free(name)
        path = self.folder / name
        versions = [path.read_bytes(), content] if path.exists() else [content]  # both, in case of a kill in between
        new = sorted(set(map(_digest, versions)).difference(self._digests(name)))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._record.open("a", encoding="utf-8") as record:
                record.write("".join(f"{digest} {name}\n" for digest in new))
        except OSError as error:
            raise WriteError(f"Cannot write {path}: {error.strerror}. Choose another `out`.") from error
        with atomic(path) as file:
            file.write(content)

    def remove(self, name: str) -> None:
        """Leaves a user's file alone."""
        if self.is_ours(name):
            (self.folder / name).unlink()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moco"
    folder.mkdir(parents=True, exist_ok=True)
    return folder
