"""What every kind of data offers to training and to evaluation."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from moco.data.draws import hashed
from moco.data.known import Known
from moco.data.spec import InputSpec
from moco.data.table import Splits

log = logging.getLogger("moco")
PADDING, WORD, HEAD, TAIL, PREFIX = range(5)  # the roles of tokens; a PREFIX is read but not pooled
Seeds = Mapping[int, np.ndarray]  # for each wanted view, one seed a sample
Draws = dict[str, Any]  # arrays with a row for each sample: NumPy's on the host, tensors in the step


@dataclass(frozen=True)
class Items:
    """Things to encode without augmentation."""

    count: int
    read: Callable[[np.ndarray], Tensor]
    view: int = 0
    labels: np.ndarray | None = None
    lengths: Callable[[], np.ndarray] | None = None  # where they vary; encoding like with like saves padding

    def take(self, rows: np.ndarray) -> "Items":
        labels, every = None if self.labels is None else self.labels[rows], self.lengths
        lengths = None if every is None else lambda: every()[rows]
        return Items(len(rows), lambda index: self.read(rows[index]), self.view, labels, lengths)


@dataclass(frozen=True)
class Classification:
    train: Items  # those that have a label
    held_out: Items
    classes: list[str]
    unseen: bool = False  # whether training lacks held-out classes, which no classifier could then predict


@dataclass(frozen=True)
class Similarity:
    first: Items
    second: Items
    scores: np.ndarray


@dataclass(frozen=True)
class Retrieval:
    """Pairs are rows (query, candidate). A number beyond the candidates is an answer that the corpus lacks."""

    queries: Items
    candidates: Items
    relevant: np.ndarray
    excluded: np.ndarray = field(default_factory=lambda: np.empty((0, 2), dtype=np.int64))
    both_ways: bool = False
    judged: tuple[np.ndarray, np.ndarray] | None = None  # all pairs that have a grade, right or not, and the grades
    popularity: np.ndarray | None = None  # of each candidate, for a baseline
    class_names: Items | None = None  # one prompt for each label of `queries`


Benchmark = Classification | Similarity | Retrieval


class Source(ABC):
    """A kind of data: it makes the views of any training sample from its id and a seed."""

    size: int  # training samples; a sample's id is its index
    inputs: Sequence[InputSpec]  # of each tower; a user's source may give dicts of their fields, with `kind`
    fingerprint: str  # changes when the training samples do
    view_count = 2  # a third view is the sample's own hard negative
    resident = False  # `make` needs its draws alone, so nothing is requested
    needs_dropout = False  # both views are the same input
    classes: Sequence[str] = ()  # the names of the labels
    labels: np.ndarray | None = None  # only where every training sample has one
    # (size, views), int64 from 0: equal numbers mark equal content. One column serves where the views are of one thing.
    # None: no content repeats.
    content: np.ndarray | None = None
    answers: np.ndarray | None = None  # (M, 2) in the numbers of `content`: each question and right passage, if needed
    splits: Splits | None = None  # what was read, and which of it is trained on and scored
    known: Known = Known()  # what a run saves of it; set once it is open
    descriptions: Items | None = None  # labelled texts that say what the classes mean
    corpus: Items | None = None  # passages that answer no training question, where mining may draw on them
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

    def samples(self, view: int = 0) -> Items:
        """The training samples, to look at. A source that augments gives them here as evaluation would."""
        return Items(self.size, lambda ids: self.views(ids, {view: hashed(view, ids)})[0], view, self.labels)

    def image_sizes(self, ids: np.ndarray) -> list[tuple[int, int]]:
        """(width, height) as stored, where that is known."""
        return []

    def set_classes(self, splits: Splits, train: Items, scored: Items) -> None:
        """Labels and benchmark from the items of the training and the scored rows."""
        if train.labels is None:
            return
        labelled, self.classes = np.flatnonzero(train.labels >= 0), splits.table.classes
        if len(labelled) == train.count:
            self.labels = train.labels
        elif len(labelled):
            log.info(
                "%s of %s training samples have a label. Classifiers use those.",
                f"{len(labelled):,}",
                f"{train.count:,}",
            )
        if scored.count:
            unseen = splits.unseen or not len(labelled)
            self.benchmark = Classification(train.take(labelled), scored, list(self.classes), unseen)
