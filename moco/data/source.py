"""What every kind of data offers to training and to evaluation."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from moco.data.census import Census

PADDING, WORD, HEAD, TAIL = range(4)  # the roles of tokens
Spec = dict[str, Any]  # a source's description of one kind of input; JSON
Seeds = Mapping[int, np.ndarray]  # for each wanted view, one seed a sample
Draws = dict[str, Any]  # arrays with a row for each sample: NumPy's on the host, tensors in the step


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
    resident = False  # `make` needs its draws alone, so nothing is requested
    needs_dropout = False  # both views are the same input
    labels: np.ndarray | None = None
    # (size, views), int64 from 0: equal numbers mark equal content. One column serves where the views are of one thing.
    # None: no content repeats.
    content: np.ndarray | None = None
    answers: np.ndarray | None = None  # (M, 2) in the numbers of `content`: each question and right passage, if needed
    census: Census | None = None  # what was read, and which of it is trained on and scored
    descriptions: Items | None = None  # labelled texts that say what the classes mean
    benchmark: Benchmark | None = None  # only where there is held-out data with real answers

    @abstractmethod
    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        """The wanted views of these samples, on the device. Each row is a pure function of its id and seed."""

    def expect(self, reads: int) -> None:  # noqa: B027
        """Training is about to ask for this many samples, so it may pay to prepare them."""

    def request(self, ids: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        """What `make` starts from, for each view. A source that reads from disk may start now and deliver later."""
        return partial(self.views, ids, seeds)

    def draw(self, ids: np.ndarray, seeds: np.ndarray, view: int) -> Draws:
        """What the host decides for `make`."""
        return {}

    def make(self, fetched: Any, draws: Draws, view: int) -> Tensor:
        """The part of a view's making that runs inside the step, where it can be compiled and captured."""
        return fetched


def fingerprint(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else ascii(part).encode())
    return digest.hexdigest()[:16]
