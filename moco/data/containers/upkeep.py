"""Keeps the cache folder from growing for ever. All that is removed here is made again when it is needed."""

import fcntl
import os
import shutil
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from moco.system.files import cache_folder

_KEPT_DAYS = 30
_MADE = ("containers/*", "decoded/*.pixels", "keys_*")  # downloads are not ours to make again


def _last_used(path: Path) -> float:
    with suppress(OSError):
        status = path.stat()
        return max(status.st_atime, status.st_mtime)
    return time.time()


def in_use(path: Path) -> BinaryIO:
    """The open file, which is not removed until it is closed."""
    file = path.open("rb")
    with suppress(OSError):  # where there are no locks, nothing is removed
        fcntl.flock(file, fcntl.LOCK_SH)
    note_use(path)
    return file


def note_use(path: Path) -> None:
    """Many file systems keep no time of reading."""
    with suppress(OSError):
        os.utime(path)


def _remove_unless_used(path: Path) -> None:
    with suppress(OSError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


def remove_old() -> None:
    """The files of one entry, such as an index and its copy, go together."""
    entries, folder = defaultdict(list), cache_folder()
    for pattern in _MADE:
        for path in folder.glob(pattern):
            entries[path.parent, path.name.lstrip(".").partition(".")[0]].append(path)
    for paths in entries.values():
        if time.time() - max(map(_last_used, paths)) > _KEPT_DAYS * 86400:
            for path in paths:
                _remove_unless_used(path)


def make_room(folder: Path, needed: int) -> int:
    """The bytes that a new file may take, once the longest unused have made way for `needed`.

    The files of `folder` never take more of the disk than they leave free.
    """

    def sizes() -> dict[Path, int]:
        return {path: path.stat().st_size for path in folder.glob("*.pixels")}

    def room() -> int:
        return (shutil.disk_usage(folder).free - sum(sizes().values())) // 2

    if needed <= room() + sum(sizes().values()):
        for path in sorted(sizes(), key=_last_used):
            if needed > room():
                _remove_unless_used(path)
    return room()
