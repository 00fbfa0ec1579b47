"""Which samples are trained on, and which are held out."""

from collections.abc import Iterable

import numpy as np

from moco.config.schema import Data
from moco.data.draws import subset
from moco.errors import MocoError


def split_called(words: Iterable[str], data: Data) -> str | None:
    """The first of train, validation and test that one of these words names, in any letter case."""
    given = {word.lower() for word in words}
    names = {"train": data.train_names, "validation": data.validation_names, "test": data.test_names}
    return next((split for split in names if given & {name.lower() for name in names[split]}), None)


def carve(count: int, labels: np.ndarray | None = None, share: float = 0.1) -> tuple[np.ndarray, np.ndarray]:
    """Indices to keep and to hold out: a fixed draw, of the same share from every class."""
    classes = np.zeros(count) if labels is None else labels
    members = [np.flatnonzero(classes == label) for label in np.unique(classes)]
    held = np.concatenate([rows[subset(len(rows), round(len(rows) * share))] for rows in members])
    if not len(held):
        raise MocoError("There are too few samples to hold any out.")
    return np.setdiff1d(np.arange(count), held), np.sort(held)


def training_rows(
    count: int, labels: np.ndarray | None, data: Data, has_validation: bool = False
) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows to train on, and those taken out for validation where the data has no such split of its own."""
    rows, held = (
        carve(count, labels) if data.held_out == "validation" and not has_validation else (np.arange(count), None)
    )
    return rows[subset(len(rows), data.limit)], held
