"""What is learnt from one pass over a large file, kept outside the data for every rank and every later run."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from moco.data.containers.upkeep import note_use
from moco.data.content import text_keys
from moco.errors import MocoError
from moco.system.files import atomic, cache_folder

_VERSION = 1  # of what an index holds


def _state(path: Path, copy: Path) -> bytes:
    own, copied = path.stat(), copy.stat().st_size if copy.exists() else None
    return json.dumps([_VERSION, own.st_size, own.st_mtime_ns, own.st_ctime_ns, copied]).encode()


def _saved(index: Path, state: bytes) -> pa.Table | None:
    with suppress(OSError, pa.ArrowException), pa.memory_map(str(index)) as file:
        reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
        return reader.read_all() if reader.schema.metadata[b"state"] == state else None
    return None


def indexed(path: Path, options: object, build: Callable[[Path], pa.Table]) -> tuple[pa.Table, Path]:
    """The index of `path` under these options, and the place where `build` may unpack it.

    Both are made anew, in the same place, once the file has been touched.
    """
    try:
        folder = cache_folder() / "containers"
        folder.mkdir(exist_ok=True)
        stem = folder / f"{text_keys([f'{os.path.realpath(path)} {options}'])[0]:016x}"
        index, copy = stem.with_suffix(".arrow"), stem.with_suffix(".data")
        if (table := _saved(index, _state(path, copy))) is not None:
            note_use(stem.with_suffix(".lock"))
            return table, copy
        with FileLock(stem.with_suffix(".lock")):
            if (table := _saved(index, _state(path, copy))) is None:
                before, table = path.stat(), build(copy)
                if path.stat().st_mtime_ns != before.st_mtime_ns:
                    raise MocoError(f"{path} is still being written. Wait until it is whole.")
                table = table.replace_schema_metadata((table.schema.metadata or {}) | {b"state": _state(path, copy)})
                with atomic(index) as file, pa.ipc.new_file(file, table.schema) as writer:
                    writer.write_table(table)
        return table, copy
    except OSError as error:
        raise MocoError(
            f"Cannot index {path} ({error}). It must be readable, and the cache writable: XDG_CACHE_HOME moves it."
        ) from error
