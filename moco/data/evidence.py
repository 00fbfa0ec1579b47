"""What the names of folders, files and arrays, and a split column, say of each sample's split."""

import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from moco.config.schema import Data
from moco.data.notices import printable, some
from moco.data.table import NO_SPLIT, SPLITS, TRAIN, SampleTable, distinct, filled
from moco.errors import MocoError

log = logging.getLogger("moco")
SEVERAL = -2  # for a name such as train_test
_PROBED = 64  # names
_SETTINGS = tuple(f"{split}_names" for split in SPLITS)
NAMES = "data.train_names, data.validation_names or data.test_names"


class Named(NamedTuple):
    """The outermost folder of a path that names a split."""

    split: int = NO_SPLIT
    depth: int = -1


def splits_called(names: Iterable[str], data: Data) -> list[int]:
    """Those that one of these names stands for, in any letter case."""
    given = {name.lower() for name in names}
    return [split for split, own in enumerate(_SETTINGS) if given & {name.lower() for name in getattr(data, own)}]


def words_of(name: str) -> list[str]:
    """Also those that are run together, as in `QATrain` and `testset`."""
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=[a-z]{3})(?=(set|data)(?![a-z]))", " ", name)
    return re.split(r"[^a-z]+", apart.lower())


def split_in(name: str, data: Data) -> int:
    """The split that a name is, or else has as a word."""
    found = splits_called([name], data)[:1] or splits_called(words_of(name), data)
    return SEVERAL if len(found) > 1 else next(iter(found), NO_SPLIT)


def stem_of(place: str) -> str:
    return posixpath.splitext(posixpath.basename(place))[0]


def family(place: str) -> str:
    """Equal for the shards of one file, whose names differ in numbers and hashes alone."""
    folder, name = posixpath.split(place)
    return posixpath.join(folder, " ".join(filter(None, words_of(re.sub(r"[0-9a-f]{8,}", "0", name)))))


def _splits_among(siblings: set[str], data: Data) -> dict[str, int]:
    """`train_set` is a split beside `test_set`, but not beside `train`, nor as one class of many."""
    exact = {name: own[0] for name in siblings if (own := splits_called([name], data))}
    worded = {name: split_in(name, data) for name in siblings - exact.keys()}
    found = exact | {name: split for name, split in worded.items() if split >= 0 and split not in exact.values()}
    if 1 < len(siblings) <= 2 * len(found):
        return found
    # Names that differ in their split alone, such as box_train and box_test, count among any number of others.
    rests = {name: [word for word in words_of(name) if not splits_called([word], data)] for name in found}
    return exact | {
        name: split
        for name, split in found.items()
        if any(rests[other] == rests[name] and found[other] != split for other in found)
    }


def name_folders(folders: Sequence[str], data: Data) -> list[Named]:
    """For each path of folders. Nothing below the outermost split counts, so a class may be called `train`."""
    parts = [tuple(filter(None, folder.split("/"))) for folder in folders]
    named, waiting, depth = [Named()] * len(parts), list(range(len(parts))), 0
    while deep_enough := [index for index in waiting if len(parts[index]) > depth]:
        siblings = defaultdict(set)
        for index in deep_enough:
            siblings[parts[index][:depth]].add(parts[index][depth])
        splits = {parent: _splits_among(names, data) for parent, names in siblings.items()}
        for index in deep_enough:
            if (split := splits[parts[index][:depth]].get(parts[index][depth])) is not None:
                named[index] = Named(split, depth)
        waiting, depth = [index for index in deep_enough if named[index].depth < 0], depth + 1
    return named


def name_files(places: Sequence[str], data: Data) -> list[int]:
    """The split of each file: its outermost folder's, or else that in its own name."""
    folders = name_folders(list(map(posixpath.dirname, places)), data)
    return [own.split if own.depth >= 0 else split_in(stem_of(place), data) for own, place in zip(folders, places)]


def _up_to(folder: str, depth: int) -> str:
    return "/".join(folder.split("/")[: depth + 1])


def by_column(table: SampleTable, data: Data, wanted: np.ndarray) -> np.ndarray:
    """What the split column says of the wanted rows. In a file that uses it, each must name a split."""
    if not table.has("split"):
        return np.full(len(table), NO_SPLIT, np.int8)
    marked = wanted & np.isin(table.file, table.file[filled(table.cells["split"])])
    values, value_of = distinct(table.cells["split"])
    splits = np.array([next(iter(splits_called([value], data)), NO_SPLIT) for value in values], np.int8)[value_of]
    if len(unknown := np.flatnonzero(marked & (splits == NO_SPLIT))):
        raise table.error(
            unknown[0],
            f"the split must be train, val or test, not {values[value_of[unknown[0]]][:40]!r}. Add it to {NAMES}, "
            "or set data.split_by=name to go by the file's name.",
        )
    return np.where(marked, splits, NO_SPLIT)


def _require_one_set(origins: Iterable[tuple[int, str]], data: Data) -> None:
    """Each origin is a split, and the folder or file that says so."""
    families: dict[int, dict[str, str]] = defaultdict(dict)
    for split, place in origins:
        families[split].setdefault(family(place), place)
    for split, places in families.items():
        chosen = data.files or getattr(data, _SETTINGS[split]) != Data.model_fields[_SETTINGS[split]].default
        if len(places) > 1 and not chosen:
            first, second, *_ = sorted(map(printable, places.values()))
            raise MocoError(
                f"{first} and {second} both look like the {SPLITS[split]} split, and may be of different data sets. "
                "Point data.root at one, or choose the files in data.files. data.files=* pools them all."
            )


def _are_classes(table: SampleTable, folders: list[str], folder_of: np.ndarray) -> bool:
    """Whether the first folder of each path is named after the sample's label."""
    if table.labels is None:
        return False
    label_of = {name: label for label, name in enumerate(table.classes)}
    return np.array_equal(np.array([label_of.get(_up_to(name, 0), -2) for name in folders])[folder_of], table.labels)


def _by_own_folder(table: SampleTable, data: Data, wanted: np.ndarray) -> tuple[np.ndarray, list[tuple[int, str]]]:
    """What the folders say that the wanted samples lie in or were packed from, and which folders those are."""
    splits = np.full(len(table), NO_SPLIT, np.int8)
    if not table.has("folder") or not wanted.any():
        return splits, []
    table = table.take(np.flatnonzero(wanted))
    folders, folder_of = distinct(table.cells["folder"])
    if _are_classes(table, folders, folder_of):
        return splits, []
    named = name_folders(folders, data)
    splits[wanted] = np.array([own.split for own in named], np.int8)[folder_of]
    return splits, [(own.split, _up_to(folder, own.depth)) for own, folder in zip(named, folders) if own.depth >= 0]


def _by_own_name(table: SampleTable, data: Data) -> np.ndarray | None:
    """Of files such as `train_7.png` and `test_2.png`, where most are so named and not all for one split."""
    own = table.cells["name"].to_numpy() if table.paths is None and table.has("name") else table.paths
    if own is None:
        return None

    def splits_of(names: np.ndarray) -> np.ndarray:
        families, family_of = np.unique([family(stem_of(name)) for name in names], return_inverse=True)
        return np.array([max(split_in(name, data), NO_SPLIT) for name in families], np.int8)[family_of]

    if np.mean(splits_of(own[:: len(own) // _PROBED + 1]) >= 0) <= 0.5:
        return None
    splits = splits_of(own)
    return splits if (splits == TRAIN).any() and (splits > TRAIN).any() else None


def _agreed(table: SampleTable, clues: dict[str, np.ndarray]) -> np.ndarray:
    """The first clue that speaks decides. It may differ from a later one only by holding out what that trains on."""
    declared = np.full(len(table), NO_SPLIT, np.int8)
    for clue, splits in clues.items():
        if len(rows := np.flatnonzero((splits == SEVERAL) & (declared == NO_SPLIT))):
            raise MocoError(f"{table.name(rows[0])}: {clue} names several splits. Give the whole name in {NAMES}.")
        if len(rows := np.flatnonzero((splits > TRAIN) & (declared >= 0) & (splits != declared))):
            row = rows[0]
            first = next(other for other in clues if clues[other][row] >= 0)
            raise MocoError(
                f"{table.name(row)}: {first} says {SPLITS[declared[row]]}, but {clue} says {SPLITS[splits[row]]}. "
                "Set data.split_by to column or name, whichever is right."
            )
        declared = np.where(declared == NO_SPLIT, np.maximum(splits, NO_SPLIT), declared)
    return declared


def weigh(table: SampleTable, data: Data) -> np.ndarray:
    """The split that the data gives each row, or `NO_SPLIT`."""
    if all(file.split != NO_SPLIT for file in table.files):
        return np.array([file.split for file in table.files], np.int8)[table.file]
    places = [file.place for file in table.files]
    outer, of_file = name_folders(list(map(posixpath.dirname, places)), data), name_files(places, data)
    in_split_folder = np.array([own.depth >= 0 for own in outer])[table.file]
    by_file = np.array(of_file, np.int8)[table.file]
    by_array = np.array([split_in(file.array, data) for file in table.files], np.int8)[table.file]
    by_array[in_split_folder] = NO_SPLIT
    has_name = (by_file >= 0) | (by_array >= 0)

    # A table's paths may lead anywhere, so they count even where the table lies in a split's folder.
    counts = ~in_split_folder | (table.paths is not None)
    by_folder, folders = _by_own_folder(table, data, counts & ~has_name if data.split_by == "name" else counts)
    column = by_column(table, data, ~(has_name | (by_folder >= 0)) | (data.split_by != "name"))
    names = {"its array's name": by_array, "its file's name": by_file, "its folder": by_folder}
    if data.split_by == "column":
        names = {clue: np.where(column >= 0, NO_SPLIT, splits) for clue, splits in names.items()}
    declared = _agreed(table, {"its split column": column} | names)

    if (declared == NO_SPLIT).all() and (by_own_name := _by_own_name(table, data)) is not None:
        return by_own_name

    origins = [
        (split, _up_to(place, own.depth) if own.depth >= 0 else place)
        for place, own, split in zip(places, outer, of_file)
        if split >= 0
    ]
    _require_one_set(origins or ([] if table.has("split") else folders), data)
    overruled = [p for p, own in zip(places, outer) if own.split == TRAIN and split_in(stem_of(p), data) > TRAIN]
    if overruled:
        log.warning("%s is trained on: its folder decides the split, and not its name.", some(overruled, 3))
    return declared


def split_depths(folders: list[str], data: Data) -> list[int]:
    """Of each folder's split, or -1. Unpacking an archive often doubles it, as in `seg_train/seg_train/`."""
    depths = [own.depth for own in name_folders(folders, data)]
    tops = [_up_to(folder, depth) for folder, depth in zip(folders, depths)]
    doubled = {top: f"{top}/{posixpath.basename(top)}/" for top in tops if top}
    plain = {top for top, folder in zip(tops, folders) if not top or not f"{folder}/".startswith(doubled[top])}
    return [depth if top in plain else depth + 1 for top, depth in zip(tops, depths)]


def with_class_folders(
    table: SampleTable, depths_of: Callable[[list[str]], list[int]], declared: np.ndarray
) -> SampleTable:
    """A loose file's class is the folder just below its split's, whose depth `depths_of` gives for each folder."""
    folders, folder_of = distinct(table.cells["folder"])
    names = [next(iter(folder.split("/")[depth + 1 :]), "") for folder, depth in zip(folders, depths_of(folders))]
    classes = sorted({names[folder] for folder in np.unique(folder_of[declared >= 0])} - {""})
    label_of = {name: label for label, name in enumerate(classes)}
    return replace(table, labels=np.array([label_of.get(name, -1) for name in names])[folder_of], classes=classes)
