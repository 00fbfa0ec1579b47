"""How formats 1 and 2 divided and recorded data, for the runs that began under them. `Rules` says where it applies."""

import logging
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from moco.config.schema import Data
from moco.data.content import fingerprint, key_of, text_keys
from moco.data.draws import hashed
from moco.data.evidence import by_column, splits_called, weigh, with_class_folders
from moco.data.table import NO_SPLIT, TRAIN, SampleTable, distinct
from moco.errors import MocoError, first_line

log = logging.getLogger("moco")
_GLANCE = 4096  # bytes, from the middle of a file and again from its end


def warn_of_leak(finding: str) -> None:
    log.warning("This run keeps the split that it began with, and trained on held-out data: %s.", finding)


def _first_split(names: Iterable[list[str]], data: Data) -> int:
    """Of the first group of names that has any. Within a group, train came before the others."""
    return next((found[0] for group in names if (found := splits_called(group, data))), NO_SPLIT)


def _by_folders(table: SampleTable, data: Data, depth: int | None) -> np.ndarray:
    folders, folder_of = distinct(table.cells["folder"])
    return np.array([_first_split([folder.split("/")[:depth]], data) for folder in folders])[folder_of]


def _by_names(table: SampleTable, data: Data) -> np.ndarray:
    """The innermost name decided, a column outranked it, and the paths in a table did not count."""
    if not table.unit:
        return _by_folders(table, data, 1)
    named = []
    for file in table.files:
        names = PurePosixPath(file.place).with_suffix("").parts[::-1] if file.place else ()
        groups = ([name, *re.split(r"[^a-z]+", name.lower())] for name in (file.array, *names))
        named.append(file.split if file.split >= 0 else _first_split(groups, data))
    splits = np.array(named)[table.file]
    if table.paths is None and table.has("folder"):
        splits = np.where(splits < 0, _by_folders(table, data, None), splits)
    column = by_column(table, data, (splits < 0) | (data.split_by != "name"))
    return np.where(column >= 0, column, splits)


def _with_training_classes(table: SampleTable) -> SampleTable:
    """Only the classes of training were numbered, and a user's data set numbered them all."""
    if table.labels is None:
        return table
    kept = np.setdiff1d(table.labels[table.declared == TRAIN], [-1])
    if table.unit in ("item", "image"):
        return table if len(kept) else replace(table, labels=None)
    if len(kept) < 2:
        return replace(table, labels=None)
    labels = np.where(np.isin(table.labels, kept), np.searchsorted(kept, table.labels), -1)
    return replace(table, labels=labels, classes=[table.classes[label] for label in kept])


def _is_text(table: SampleTable) -> bool:
    return not {"text", "caption"}.isdisjoint(table.cells.column_names)


def declared(
    table: SampleTable, data: Data, bare_classes: bool
) -> tuple[SampleTable, bool, Callable[[np.ndarray], None]]:
    """The rows as they were listed, whether they named splits, and what warns if today's rules hold any of some out."""
    splits = _by_names(table, data)
    has_splits = bool((splits >= 0).any())
    if not has_splits:
        splits[:] = TRAIN
    try:
        today, conflict = weigh(table, data), ""
    except MocoError as error:
        today, conflict = splits, first_line(error)
    if not table.unit and (has_splits or bare_classes):
        table = with_class_folders(table, lambda folders: [0 if has_splits else -1] * len(folders), splits)
    in_class = np.zeros(len(table), bool) if table.labels is None else table.labels >= 0
    table = _with_training_classes(replace(table, declared=splits))
    rows = np.argsort(splits, kind="stable") if not table.unit or _is_text(table) else np.arange(len(table))
    if not table.unit:  # held-out files were listed only in class folders
        rows = rows[(splits[rows] == TRAIN) | (splits[rows] > TRAIN) & in_class[rows] & (table.labels is not None)]
    elif _is_text(table):
        rows = rows[splits[rows] >= 0]
    elif table.unit == "item" and table.labels is not None:
        table = replace(table, declared=np.where(in_class, splits, NO_SPLIT))
    table = table.take(rows)

    def warn(train: np.ndarray) -> None:
        if conflict:
            log.warning(
                "This run keeps the split that it began with, and may have trained on held-out data: %s", conflict
            )
        elif len(leaked := train[today[rows][train] > TRAIN]):
            warn_of_leak(f"{len(leaked):,} of its {len(train):,} training samples, such as {table.name(leaked[0])}")

    return table, has_splits, warn


def _glance(size: int, read: Callable[[int, int], bytes]) -> int:
    """`read` takes a count of bytes and where they start."""
    if size <= 2 * _GLANCE:
        return key_of(read(size, 0))
    return key_of(b"%d" % size + read(_GLANCE, (size - _GLANCE) // 2) + read(_GLANCE, size - _GLANCE))


def partial_keys(table: SampleTable) -> np.ndarray:
    """Of images, from each file's size and 8 KB of it. Arrays, and files that are gone, have their usual keys."""
    keys = table.cells["key"].to_numpy().copy()
    for row in range(len(table)):
        file = table.files[table.file[row]]
        if table.paths is not None and os.access(path := os.path.join(table.base, table.paths[row]), os.R_OK):
            with open(path, "rb", buffering=0) as opened:
                keys[row] = _glance(os.path.getsize(path), lambda count, at: os.pread(opened.fileno(), count, at))
        elif file.sample and table.unit == "sample" and file.pixels is None:
            content = file.sample(table.number[row]).load()
            keys[row] = _glance(len(content), lambda count, at: content[at : at + count])  # noqa: B023
    return keys


def digests(table: SampleTable) -> np.ndarray:
    """As a manifest of format 2 has them."""
    has_images = "key" in table.cells.column_names
    keys = partial_keys(table) if has_images and table.paths is not None else table.digests
    if _is_text(table):
        return table.cell_digests() + (hashed(table.declared, keys) if has_images else hashed(table.declared))
    if not table.unit and table.paths is not None:
        return hashed(text_keys(table.paths), keys)
    if table.unit == "item":
        return hashed(keys, text_keys(table.texts("label")), table.declared)
    if table.unit == "image" and table.labels is not None:
        return hashed(keys, table.labels, table.declared > TRAIN)
    return hashed(
        keys, hashed(table.declared, 0 if table.labels is None else text_keys([*table.classes, ""])[table.labels])
    )


def training_fingerprint(name: str, source: Any) -> str:
    """As a checkpoint of format 1 has it, for the source of that `data.name`."""
    train = source.splits.table.take(source.splits.train)
    if name in ("sentences", "sentence-pairs"):
        return fingerprint([tokens.texts.take(np.arange(source.size)) for tokens in source.columns])
    if name == "relations":
        return fingerprint([[row["text"], row["head"], row["tail"]] for row in train.records()], source.labels)
    if name == "captions":
        return fingerprint([(row["image"], row["caption"]) for row in train.records()])
    if name == "interactions":
        return fingerprint(source.pairs)
    if name == "series":
        return fingerprint([Path(path).name for path in train.paths], source.size)
    return fingerprint(source.labels if train.paths is None else train.paths.tolist())
