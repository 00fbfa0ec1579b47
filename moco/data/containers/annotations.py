"""The split and the class of each sample of a container."""

import logging
import re
from pathlib import Path

import numpy as np

from moco.config.schema import Config, Data
from moco.data.census import SPLITS
from moco.data.containers.container import Container
from moco.data.holdout import split_called
from moco.data.notices import counted, leave_out, some
from moco.data.readers.records import distinct
from moco.errors import MocoError

log = logging.getLogger("moco")


def _named(names: list[str], data: Data) -> int:
    """The split in the first of these names that has one, as an index into SPLITS, or else -1."""
    found = (split_called([name, *re.split(r"[^a-z]+", name.lower())], data) for name in names)
    return next((SPLITS.index(split) for split in found if split), -1)


def splits_of(container: Container, root: Path, data: Data) -> np.ndarray:
    """Indices into SPLITS. Where nothing names a split, all is for training; otherwise what has none gets -1."""
    places = [
        part.path.relative_to(root).with_suffix("").parts[::-1] if root.is_dir() else () for part in container.parts
    ]
    named = [_named([part.member, *place], data) for part, place in zip(container.parts, places)]
    declared = np.array(named, dtype=np.int8)[container.part]
    if container.has("folder") and (declared < 0).any():  # a packed tree, with train/ and val/ inside
        folders, folder_of = distinct(container.texts("folder"))
        inside = [split_called(folder.split("/"), data) for folder in folders]
        declared = np.where(declared < 0, np.array([SPLITS.index(s) if s else -1 for s in inside])[folder_of], declared)
    if container.has("split"):
        values, value_of = distinct(container.texts("split"))
        own = np.array([SPLITS.index(s) if (s := split_called([value], data)) else -1 for value in values])[value_of]
        marked = np.array(["split" in part.index.column_names for part in container.parts])[container.part]
        marked &= (declared < 0) | (data.split_by == "column")
        if len(unknown := np.flatnonzero(marked & (own < 0))):
            raise MocoError(
                f"{container[unknown[0]]}: the split must be train, val or test, not {values[value_of[unknown[0]]]!r}. "
                "Add it to data.train_names, data.validation_names or data.test_names."
            )
        declared = np.where(marked, own, declared)
    if (declared < 0).all():
        return np.zeros_like(declared)
    if not (declared == 0).any():
        raise MocoError(f"{root} has a held-out split but no train split. Name it in data.train_names.")
    if (declared < 0).any():
        files = [container.title(container.parts[part]) for part in np.unique(container.part[declared < 0])]
        lost = counted(int((declared < 0).sum()), "sample")
        leave_out(files, f"({lost}) named for no split (see data.train_names and data.test_names)")
    return declared


def classes_of(container: Container, declared: np.ndarray, config: Config) -> tuple[np.ndarray | None, list[str]]:
    """Each sample's label, -1 where its cell is empty or -1, and the names of the classes that training has."""
    if not container.has("label"):
        if (name := config.columns.label) != "label":
            raise MocoError(f"{config.data.root} has no labels named {name}. Correct columns.label, or unset it.")
        return None, []
    values, value_of = distinct(container.texts("label"))
    known, train = np.array([value not in ("", "-1") for value in values])[value_of], declared == 0
    if known[train].any() and len(bare := np.flatnonzero(train & ~known)):
        raise MocoError(
            f"{len(bare):,} of {train.sum():,} training samples have no label, such as {container[bare[0]]}. "
            "Label all, or none."
        )
    classes = [values[value] for value in np.unique(value_of[train & known])]
    if len(classes) < 2:
        return None, []
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)
    label_of = {name: label for label, name in enumerate(classes)}
    labels = np.array([label_of.get(value, -1) for value in values])[value_of]
    if len(strange := np.flatnonzero(known & (labels < 0) & (declared > 0))):
        raise MocoError(
            f"{container[strange[0]]} has the label {values[value_of[strange[0]]]!r}, which no training sample has. "
            f"Training has {some(classes)}. See columns.label."
        )
    return labels, classes
