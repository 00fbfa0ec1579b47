"""Which of a user's tables, or which rows of one, are for training and which are held out."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from moco.config.schema import Data
from moco.data.holdout import SPLIT_NAMES, training_rows
from moco.data.tables import SUFFIXES, Record
from moco.errors import MocoError


def table_files(root: Path) -> list[Path]:
    found = [root] if root.is_file() else sorted(p for p in root.iterdir() if p.suffix.lower() in SUFFIXES)
    aside = ("readme", "license", "licence", "labels", ".", "~$")
    return [path for path in found if path == root or not path.name.lower().startswith(aside)]


def _split_named(words: Sequence[str]) -> str | None:
    return next((split for split, names in SPLIT_NAMES.items() if set(names) & set(words)), None)


def read_splits(root: Path, read: Callable[[Path], list[Record]]) -> dict[str, list[Record]]:
    """Rows by split: from files named for theirs, or from one file with an optional split column."""
    files = table_files(root)
    named: dict[str, Path] = {}
    for path in files if root.is_dir() else ():
        if split := _split_named(re.split(r"[^a-z]+", path.stem.lower())):
            if split in named:
                raise MocoError(f"{named[split]} and {path} both look like the {split} split. Move one away.")
            named[split] = path
    splits = {split: read(path) for split, path in named.items()}
    if not named:
        if len(files) != 1:
            raise MocoError(f"{root} has {len(files)} tables and none named train. Set data.root to the file to read.")
        records = read(files[0])
        marked = any("split" in record for record in records)
        for record in records:
            split = _split_named([record["split"].lower()]) if marked else "train"
            if split is None:
                raise record.error(f"the split must be train, val or test, not {record['split']!r}.")
            splits.setdefault(split, []).append(record)
    if "train" not in splits:
        raise MocoError(f"{root} has no train split.")
    return splits


def choose_rows(
    splits: dict[str, list[Record]], data: Data, by: str | None = None
) -> tuple[list[Record], list[Record]]:
    """The rows to train on and to evaluate on. A validation split that must be made takes a share of each `by`."""
    train = splits["train"]
    labels = np.unique([record[by] for record in train], return_inverse=True)[1] if by else None
    rows, carved = training_rows(len(train), labels, data, has_validation="validation" in splits)
    held_out = splits.get(data.held_out) or splits.get("validation", [])
    return [train[row] for row in rows], held_out if carved is None else [train[row] for row in carved]
