"""Which samples are trained on, and which are held out. Samples that share content stay on one side."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from moco.config.schema import Data
from moco.data.census import SPLITS, Census, Contents, Inventory
from moco.data.draws import subset
from moco.data.notices import counted, some
from moco.errors import MocoError

log = logging.getLogger("moco")
_SHARED = " In a table, name a column that is meant to recur in data.shared_columns."


def split_called(words: Iterable[str], data: Data) -> str | None:
    """The first of train, validation and test that one of these words names, in any letter case."""
    given = {word.lower() for word in words}
    names = {"train": data.train_names, "validation": data.validation_names, "test": data.test_names}
    return next((split for split in names if given & {name.lower() for name in names[split]}), None)


@dataclass(frozen=True)
class Samples:
    inventory: Inventory
    contents: Contents
    declared: np.ndarray  # the split that the data gives each, as an index into SPLITS; -1 for one that is not used
    labels: np.ndarray | None = None


def _leaders(samples: Samples, rows: np.ndarray) -> np.ndarray:
    """For each of `rows`, the first of them that shared content links it to, however indirectly."""
    from scipy.sparse import coo_array, csgraph

    contents, count = samples.contents, len(samples.declared)
    mine = np.isin(contents.owners, rows)
    owners = contents.owners[mine]
    _, first, kind = np.unique(contents.keys[mine], return_index=True, return_inverse=True)
    links = coo_array((np.ones(len(owners), dtype=bool), (owners, owners[first][kind])), shape=(count, count))
    groups = csgraph.connected_components(links, directed=False)[1][rows]
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    return rows[first][group]


def _carve(samples: Samples, rows: np.ndarray, share: float, by_content: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows to keep and to hold out: a fixed draw of whole groups, the same share from every class."""
    leaders = _leaders(samples, rows) if by_content else rows
    groups, sizes = np.unique(leaders, return_counts=True)
    groups = groups[sizes <= max(share * len(rows), np.median(sizes))]  # one that links much of the data stays
    classes = np.zeros(len(groups)) if samples.labels is None else samples.labels[groups]
    members = [groups[classes == label] for label in np.unique(classes)]
    held = np.isin(leaders, np.concatenate([own[subset(len(own), round(len(own) * share))] for own in members]))
    if not held.any():
        linked = f": by the content that they share, the {len(rows):,} form {counted(len(sizes), 'group')}.{_SHARED}"
        raise MocoError("There are too few samples to hold any out" + (linked if len(sizes) < len(rows) else "."))
    return rows[~held], rows[held]


def _without_held_out(samples: Samples, train: np.ndarray, held_out: np.ndarray, by_content: bool) -> np.ndarray:
    shared = samples.contents.holding(train, samples.contents.of(held_out))
    if not shared.any():
        return train
    names = [samples.inventory.name(row) for row in train[shared][:3]]
    which = f"{shared.sum():,} of {len(train):,} training samples"
    if not by_content:
        log.warning("This run keeps its format-1 split, in which %s share content with held-out ones.", which)
        return train
    if shared.all():
        advice = _SHARED * (samples.inventory.unit != "item")
        raise MocoError(f"All training samples share content with held-out ones, such as {some(names)}.{advice}")
    log.warning("Left out %s that share content with held-out ones, such as %s.", which, some(names))
    return train[~shared]


def divide(
    samples: Samples,
    data: Data,
    by_content: bool,
    *,
    draw_test: bool = False,
    draw_validation: bool = True,
    leave_out: bool = True,
) -> Census:
    """Both held-out splits are kept out of training, whichever is scored, so that either can be scored later.

    Without `leave_out`, the caller removes held-out content from the training rows, which stay.
    """
    train, validation, test = (np.flatnonzero(samples.declared == index) for index in range(len(SPLITS)))
    if draw_test:
        train, test = _carve(samples, train, 0.2, by_content)
    if leave_out:
        train = _without_held_out(samples, train, np.concatenate([validation, test]), by_content)
    split = "test" if data.held_out == "test" and len(test) else "validation"
    drawn = draw_test and split == "test"
    if data.held_out == "validation" and draw_validation and not len(validation):
        (train, validation), drawn = _carve(samples, train, 0.1, by_content), True
    scored = test if split == "test" else validation
    if len(scored):
        log.info("The %s split has %s%s.", split, counted(len(scored), "sample"), ", a fixed draw" * drawn)
    if data.limit and data.limit < len(train):
        log.info("data.limit keeps %s of %s.", f"{data.limit:,}", counted(len(train), "training sample"))
    train = train[subset(len(train), data.limit)]
    return Census(samples.inventory, samples.contents, train, scored, np.concatenate([validation, test]), split, drawn)
