"""What every kind of data offers to training and to evaluation."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from moco.config.schema import Data
from moco.data.draws import subset
from moco.errors import MocoError

Seeds = Mapping[int, np.ndarray]  # for each wanted view, one seed a sample
SPLIT_NAMES = {"train": ("train",), "validation": ("val", "valid", "validation", "dev"), "test": ("test",)}


@dataclass(frozen=True)
class Items:
    """Things to encode without augmentation."""

    count: int
    read: Callable[[np.ndarray], Tensor]
    view: int = 0
    labels: np.ndarray | None = None
    lengths: np.ndarray | None = None  # where they vary; encoding like with like saves padding

    def take(self, rows: np.ndarray) -> "Items":
        labels, lengths = (None if column is None else column[rows] for column in (self.labels, self.lengths))
        return Items(len(rows), lambda index: self.read(rows[index]), self.view, labels, lengths)


@dataclass(frozen=True)
class Classification:
    train: Items
    held_out: Items
    classes: list[str]


@dataclass(frozen=True)
class Similarity:
    first: Items
    second: Items
    scores: np.ndarray


@dataclass(frozen=True)
class Retrieval:
    """Pairs are rows (query, candidate)."""

    queries: Items
    candidates: Items
    relevant: np.ndarray
    excluded: np.ndarray = field(default_factory=lambda: np.empty((0, 2), dtype=np.int64))
    both_ways: bool = False
    popularity: np.ndarray | None = None  # of each candidate, for a baseline
    class_names: Items | None = None  # one prompt for each label of `queries`


Benchmark = Classification | Similarity | Retrieval


class Source(ABC):
    size: int  # training samples; a sample's id is its index
    inputs: list[dict[str, Any]]  # a description of the input of each tower
    fingerprint: str  # changes when the training samples do
    view_count = 2  # a third view is the sample's own hard negative
    needs_dropout = False  # both views are the same input
    labels: np.ndarray | None = None
    descriptions: Items | None = None  # labelled texts that say what the classes mean
    benchmark: Benchmark | None = None  # only where there is held-out data with real answers

    @abstractmethod
    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        """The wanted views of these samples, on the device. Each row is a pure function of its id and seed."""

    def request(self, ids: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        """Like `views`, but a source that reads from disk may start now and deliver later."""
        return partial(self.views, ids, seeds)


def fingerprint(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else ascii(part).encode())
    return digest.hexdigest()[:16]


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
