"""Which of a user's tables, or which rows of one, are for training and which are held out."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from moco.config.schema import Data
from moco.data.holdout import split_called, training_rows
from moco.data.notices import is_hidden, is_note, leave_out
from moco.data.records import Table, distinct
from moco.data.tables import SUFFIXES
from moco.errors import MocoError

log = logging.getLogger("moco")


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name) and not is_note(path.name))


def table_files(root: Path) -> list[Path]:
    if root.is_file():
        return [root]
    return [p for p in _entries(root) if p.suffix.lower() in SUFFIXES and not p.name.lower().startswith("labels")]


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


def choose_rows(splits: dict[str, Table], data: Data, by: str | None = None) -> tuple[Table, Table]:
    """The rows to train on and to evaluate on. A validation split that must be made takes a share of each `by`."""
    train = splits["train"]
    labels = distinct(train.column(by))[1] if by else None
    rows, carved = training_rows(len(train), labels, data, has_validation="validation" in splits)
    held_out = splits.get(data.held_out) or splits.get("validation") or train.take(rows[:0])
    return train.take(rows), held_out if carved is None else train.take(carved)
