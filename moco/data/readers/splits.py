"""Which of a user's tables, or which rows of one, are for training and which are held out."""

import logging
import re
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np

from moco.config.schema import Data
from moco.data.census import SPLITS, Contents
from moco.data.holdout import split_called
from moco.data.notices import is_hidden, is_note, leave_out
from moco.data.readers.delimited import filled
from moco.data.readers.records import Table, distinct
from moco.data.readers.tables import SUFFIXES
from moco.errors import MocoError

log = logging.getLogger("moco")


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name) and not is_note(path.name))


def table_files(root: Path) -> list[Path]:
    if root.is_file():
        return [root]
    files = [p for p in _entries(root) if not p.name.lower().startswith("labels")]
    return [p for p in files if p.suffix.lower() in SUFFIXES] or [p for p in files if p.suffix.lower() == ".parquet"]


def name_the_unread(root: Path, read: Sequence[Path], used: Callable[[Path], bool] | None = None) -> None:
    """`used` tells the files and folders in `root` that are read in another way."""
    if root.is_dir():
        rest = [path for path in _entries(root) if path not in read and not (used and used(path))]
        leave_out([path.name for path in rest if not path.is_dir()], f"in {root}")
        leave_out([path.name for path in rest if path.is_dir()], f"in {root}", "folder")


def _by_column(table: Table, data: Data, named: bool) -> dict[str, Table]:
    values, value_of = distinct(table.column("split"))
    splits = [split_called([value], data) or "" for value in values]
    if "" in splits:
        row = int(np.array([not split for split in splits])[value_of].argmax())
        instead = ", or set data.split_by=name to go by the file's name" * named
        raise table.error(
            row,
            f"the split must be train, val or test, not {values[value_of[row]][:40]!r}. "
            f"Add it to data.train_names, data.validation_names or data.test_names{instead}.",
        )
    return {split: table.take(np.flatnonzero(np.equal(splits, split)[value_of])) for split in dict.fromkeys(splits)}


def _named_files(root: Path, data: Data) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for path in table_files(root) if root.is_dir() else ():
        if split := split_called([path.stem, *re.split(r"[^a-z]+", path.stem.lower())], data):
            if split in named:
                raise MocoError(f"{named[split]} and {path} both look like the {split} split. Move one away.")
            named[split] = path
    return named


def read_splits(
    root: Path, read: Callable[[Path], Table], data: Data, used: Callable[[Path], bool] | None = None
) -> dict[str, Table]:
    """Rows by split, from the files named for one, or else from the only table. A split column outranks a name."""
    files = named = _named_files(root, data)
    if not named:
        if len(tables := table_files(root)) != 1:
            raise MocoError(f"{root} has {len(tables)} tables and none named train. Set data.root to the file to read.")
        files = {"train": tables[0]}
    splits: dict[str, Table] = {}
    for name, path in files.items():
        table = read(path)
        marked = table.has("split") and not (named and data.split_by == "name")
        parts = _by_column(table, data, bool(named)) if marked else {name: table}
        if marked:
            log.info("By its split column: %s.", ", ".join(f"{len(rows):,} {split}" for split, rows in parts.items()))
        splits |= {split: splits[split] + rows if split in splits else rows for split, rows in parts.items()}
    name_the_unread(root, list(files.values()), used)
    if "train" not in splits:
        raise MocoError(f"{root} has no train split. If it has another name, set data.train_names.")
    return splits


def joined(splits: dict[str, Table]) -> tuple[Table, np.ndarray]:
    """All rows, and the split of each as an index into SPLITS."""
    present = [split for split in SPLITS if split in splits]
    declared = np.repeat([SPLITS.index(split) for split in present], [len(splits[split]) for split in present])
    return reduce(add, (splits[split] for split in present)), declared


def contents_of(table: Table, keys: dict[str, np.ndarray], data: Data, images: Sequence[str] = ()) -> Contents:
    """From the keys of each column that tells samples apart."""
    if unknown := [column for column in data.shared_columns if column not in keys]:
        raise MocoError(f"data.shared_columns: {data.name} data is split by {', '.join(keys)}, not by {unknown[0]}.")
    owners = {name: np.flatnonzero(filled(table.cells[name])) for name in keys if name not in data.shared_columns}
    if not owners:
        raise MocoError("data.shared_columns must leave a column by which to tell held-out samples from the rest.")
    held = np.concatenate([keys[name][rows] for name, rows in owners.items()])
    return Contents(held, np.concatenate(list(owners.values())), images if "image" in owners else ())
