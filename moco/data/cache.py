"""The cache folder: indexes of the user's files, and its upkeep. All that is removed is made again when needed."""

import fcntl
import json
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
from filelock import FileLock

from moco.data.content import text_keys
from moco.errors import MocoError
from moco.system.files import atomic, cache_folder

_VERSION = 2  # of what an index holds
_KEPT_DAYS = 30
# The names that we give, by folder. Downloads are not ours to make again.
_MADE = {
    "containers": r"\.?[0-9a-f]{16}\.(arrow|data|lock)(\.partial)?",
    "decoded": r"\.?[0-9a-f]{16}\.pixels(\.partial)?",
    "": r"keys_(glance|whole)-[0-9a-f]{16}",
}


def state_of(status: os.stat_result) -> int:
    """Changes whenever a file is touched. Only its content tells whether that was an edit."""
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _read_index(path: Path) -> pa.Table | None:
    with suppress(OSError, pa.ArrowException), pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
    return None


def cached(
    name: object, is_current: Callable[[pa.Table, Path], bool], build: Callable[[pa.Table | None, Path], pa.Table]
) -> tuple[pa.Table, Path]:
    """The index that is kept under `name`, and a place beside it where `build` may unpack the data.

    `build` gets the earlier index, if any. One process builds, and the other ranks then find its work.
    """
    folder = cache_folder() / "containers"
    folder.mkdir(exist_ok=True)
    stem = folder / f"{text_keys([f'{_VERSION} {name}'])[0]:016x}"
    path, copy, lock = (stem.with_suffix(ending) for ending in (".arrow", ".data", ".lock"))
    index = _read_index(path)
    if index is not None and is_current(index, copy):
        note_use(lock)
        return index, copy
    with FileLock(lock):
        index = _read_index(path)
        if index is None or not is_current(index, copy):
            index = build(index, copy)
            with atomic(path) as file, pa.ipc.new_file(file, index.schema) as writer:
                writer.write_table(index)
    remove_old()
    return index, copy


def indexed(path: Path, options: object, build: Callable[[Path], pa.Table]) -> tuple[pa.Table, Path]:
    """`cached` for one large file, whose index is made anew once it has been touched."""

    def state(copy: Path) -> bytes:
        return json.dumps([state_of(path.stat()), copy.stat().st_size if copy.exists() else None]).encode()

    def rebuilt(_: pa.Table | None, copy: Path) -> pa.Table:
        before, index = path.stat(), build(copy)
        if path.stat().st_mtime_ns != before.st_mtime_ns:
            raise MocoError(f"{path} is still being written. Wait until it is whole.")
        return index.replace_schema_metadata((index.schema.metadata or {}) | {b"state": state(copy)})

    try:
        name = os.path.realpath(path), options
        return cached(name, lambda index, copy: index.schema.metadata[b"state"] == state(copy), rebuilt)
    except OSError as error:
        raise MocoError(
            f"Cannot index {path} ({error}). It must be readable, and the cache writable: XDG_CACHE_HOME moves it."
        ) from error


def made_in(name: str) -> list[Path]:
    """Our own files in one folder of the cache. A link is never ours."""
    paths = (cache_folder() / name).glob("*")
    return [path for path in paths if re.fullmatch(_MADE[name], path.name) and not path.is_symlink()]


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
    entries = defaultdict(list)
    for name in _MADE:
        for path in made_in(name):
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
        return {path: path.stat().st_size for path in made_in(folder.name) if path.suffix == ".pixels"}

    def room() -> int:
        return (shutil.disk_usage(folder).free - sum(sizes().values())) // 2

    if needed <= room() + sum(sizes().values()):
        for path in sorted(sizes(), key=_last_used):
            if needed > room():
                _remove_unless_used(path)
    return room()
