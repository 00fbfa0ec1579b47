"""Loose files: listing them, looking at each once, and noticing when one changes under a run."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moco.config.schema import Data
from moco.data.cache import cached, state_of
from moco.data.content import fingerprint, key_of
from moco.data.evidence import split_in
from moco.data.images.formats import DESCRIPTION, Changed, describe
from moco.data.notices import counted, leave_out, printable
from moco.data.table import NO_SPLIT, File, Sample, SampleTable
from moco.errors import MocoError
from moco.system.printing import Ticker

_AT_ONCE, _THREADS = 64, 8
_WORTH_THREADS = 2e-4  # seconds a file; on quicker work, threads only contend for the interpreter
_SETTLED = 0.05  # seconds; a file that was written just now could be written again within one tick of its clock
_INDEX = pa.schema({"state": pa.int64()} | DESCRIPTION)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_note(name: str) -> bool:
    """A file that comes with data and holds none, so that its being left out is no news."""
    return os.path.basename(name).lower().startswith(("readme", "license", "licence", "~$", "thumbs.db", "desktop.ini"))


def _walk(root: Path, folder: str, above: set[str], visited: set[str], data: Data) -> Iterator[list[str]]:
    """A linked folder is followed once within each split."""
    real = os.path.realpath(root / folder)
    if real in visited:
        return
    visited.add(real)
    files, folders = [], []
    try:
        with os.scandir(root / folder) as entries:
            for entry in entries:
                if entry.is_dir():
                    folders.append(entry.name)
                elif entry.name[0] != ".":
                    files.append(folder + entry.name)
    except OSError as error:
        raise MocoError(f"Cannot list {error.filename}: {error.strerror}.") from error
    yield files
    above = above | {real}
    for name in sorted(name for name in folders if not is_hidden(name)):
        yield from _walk(
            root, f"{folder}{name}/", above, visited if split_in(name, data) == NO_SPLIT else set(above), data
        )


def chosen(names: list[str], root: Path, data: Data) -> list[str]:
    """Those that `data.files` names."""
    if not data.files:
        return names
    patterns = [pattern.removeprefix("./") for pattern in data.files]
    patterns += [f"{pattern.rstrip('/')}/*" for pattern in patterns]
    found = [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
    if not found:
        raise MocoError(f"data.files={','.join(data.files)} names no file in {root}. Patterns start from that folder.")
    return found


def list_files(root: Path, data: Data) -> list[str]:
    """Every file below `root` that is not hidden, by its path from there, sorted."""
    if not root.is_dir():
        raise MocoError(f"data.root: {root} is not a folder. If it is an archive, unpack it.")
    return chosen(sorted(chain.from_iterable(_walk(root, "", set(), set(), data))), root, data)


def endings_of(suffixes: tuple[str, ...], data: Data) -> tuple[str, ...]:
    return tuple("." + suffix.lower().lstrip("*.") for suffix in data.suffixes) if data.suffixes else suffixes


def ending_in(names: Sequence[str], endings: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.lower().endswith(endings)]


def arrow_names(names: Any) -> pa.Array:
    try:
        return pa.array(names, pa.string())
    except (UnicodeError, pa.ArrowException):
        return pa.array(map(printable, names), pa.string())


def folders_of(names: Any) -> pa.Array:
    return arrow_names([name.rpartition("/")[0] for name in names])


def loose_files(root: Path, names: list[str], wanted: list[str], endings: tuple[str, ...]) -> SampleTable:
    """A row for each of the `wanted` among `names`. The others are counted and named."""
    if len(wanted) < len(names) or not wanted:
        others = sorted(name for name in set(names).difference(wanted) if not is_note(name))
        kinds = ", ".join(sorted({os.path.splitext(name)[1].lower() or "no ending" for name in others})[:8])
        if not wanted:
            only = f", only {counted(len(others), 'other file')} ({kinds})" if others else ""
            raise MocoError(f"{root} holds no files ending in {', '.join(endings)}{only}. See data.suffixes.")
        leave_out([root / name for name in others], f"of a type that is not read ({kinds})")
    table = SampleTable.of(File(root), pa.table({"folder": folders_of(wanted)}), "")
    return replace(table, paths=np.array(wanted, dtype=object), base=str(root))


def each_file(action: Callable[[Sequence[str]], list[Any]], paths: Sequence[str], work: str) -> Iterator[list[Any]]:
    """`action` takes some paths at a time. Threads join in where files are large, or the disk is far."""
    ticker, seconds = Ticker(work, len(paths)), [0.0]
    for path in paths[:_AT_ONCE]:
        began = time.perf_counter()
        found = action([path])
        seconds.append(time.perf_counter() - began)
        yield found
    slow = np.median(seconds) > _WORTH_THREADS
    size = _AT_ONCE if slow else 64 * _AT_ONCE
    with ThreadPoolExecutor(_THREADS) as pool:
        parts = (paths[start : start + size] for start in range(_AT_ONCE, len(paths), size))
        for found in pool.map(action, parts) if slow else map(action, parts):
            ticker.advance(len(found))
            yield found


def _states(folder: int, paths: Sequence[str]) -> list[int]:
    states = []
    for path in paths:
        try:
            states.append(state_of(os.stat(path, dir_fd=folder)))
        except OSError:
            states.append(0)
    return states


def _look_at(base: str, paths: Sequence[str]) -> list[tuple[int, ...]]:
    rows: list[tuple[int, ...]] = []
    for path in paths:
        try:
            with open(os.path.join(base, path), "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                settled = time.time() - status.st_ctime > _SETTLED
                rows.append((state_of(status) if settled else -1, *describe(file.read())))
        except OSError:  # whoever decodes the file refuses or skips it
            rows.append((0, key_of(os.fsencode(os.path.basename(path))), 0, False, 0))
    return rows


def index_files(base: str, paths: Sequence[str]) -> pa.Table:
    """The `state` and the description of each image. A file is read once, and again only after it has been touched."""
    folder = os.open(base or ".", os.O_RDONLY)
    try:
        states = np.fromiter(
            chain.from_iterable(each_file(partial(_states, folder), paths, "Checking files")), np.int64
        )
    finally:
        os.close(folder)
    names = arrow_names(paths)

    def is_current(index: pa.Table, _: Path) -> bool:
        return index["name"].equals(pa.chunked_array([names])) and np.array_equal(index["state"], states)

    def build(earlier: pa.Table | None, _: Path) -> pa.Table:
        kept, stale = _INDEX.empty_table(), np.ones(len(paths), bool)
        if earlier is not None:
            kept = earlier.select(_INDEX.names).take(pc.index_in(names, earlier["name"].combine_chunks()))
            stale = kept["state"].fill_null(-1).to_numpy() != states
            kept = kept.filter(~stale)
        found = each_file(
            partial(_look_at, base), [paths[row] for row in np.flatnonzero(stale).tolist()], "Reading new files"
        )
        fresh = [pa.table(list(map(list, zip(*rows))), schema=_INDEX) for rows in found if rows]
        index = pa.concat_tables([kept, *fresh]).take(np.argsort(np.argsort(stale, kind="stable")))
        return index.append_column("name", names).combine_chunks()

    with suppress(OSError, MocoError):  # a cache that cannot be written only costs time
        return cached((os.path.realpath(base), fingerprint(paths[0])), is_current, build)[0].drop_columns("name")
    return build(None, Path()).drop_columns("name")


def _read_unchanged(path: str, state: int, key: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        content = file.read()
        if state_of(os.fstat(file.fileno())) != state and key_of(content) != key:
            raise Changed(path)
    return content


def samples_of(table: SampleTable) -> Callable[[int], Sample]:
    """The way to load each row's image. One that has been looked at is refused if its content has changed since."""
    paths, base = table.paths, table.base
    if paths is None:
        return lambda row: table.files[table.file[row]].sample(int(table.number[row]))  # type: ignore[misc]
    if "state" not in table.cells.column_names:
        return lambda row: Sample(path := os.path.join(base, paths[row]), Path(path).read_bytes)
    states, keys = table.cells["state"].to_numpy(), table.cells["key"].to_numpy()

    def sample(row: int) -> Sample:
        path = os.path.join(base, paths[row])
        return Sample(path, partial(_read_unchanged, path, int(states[row]), int(keys[row])))

    return sample
