"""Everything that a source read: where each sample stands, what it holds, and what it is used for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from moco.data.content import among, glance_keys, keys_of, whole_keys
from moco.data.notices import printable

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Inventory:
    """A place and a digest for each sample. Neither depends on where the data is kept, or on how it is divided."""

    files: Sequence[str]
    file: np.ndarray  # an index into `files`
    number: np.ndarray  # of the sample within its file
    unit: str  # what that counts, such as "line"; empty where a sample is a whole file
    digests: np.ndarray  # of all that was read for the sample, labels and split included

    def name(self, row: int) -> str:
        return printable(self.files[self.file[row]]) + f" {self.unit} {self.number[row]}" * bool(self.unit)

    def __add__(self, other: "Inventory") -> "Inventory":
        file = np.concatenate([self.file, other.file.astype(np.int32) + len(self.files)])
        number, digests = np.concatenate([self.number, other.number]), np.concatenate([self.digests, other.digests])
        return Inventory([*self.files, *other.files], file, number, self.unit, digests)

    @cached_property
    def fingerprint(self) -> str:
        return f"{keys_of([self.digests])[0]:016x}"


@dataclass(frozen=True)
class Contents:
    """A sample may hold several contents: both sides of a pair, or the windows of a recording."""

    keys: np.ndarray
    owners: np.ndarray  # the sample that holds each
    images: Sequence[str] = field(default=(), repr=False)  # the file of each sample, if it has one
    aliases: Sequence[np.ndarray] = field(default=(), repr=False)  # other keys that each sample may go by

    @classmethod
    def single(cls, keys: np.ndarray, images: Sequence[str] = ()) -> "Contents":
        return cls(keys, np.arange(len(keys)), images)

    def of(self, rows: np.ndarray) -> np.ndarray:
        return self.keys[np.isin(self.owners, rows)]

    def holding(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Whether each of `rows` holds any of `keys`."""
        mine = np.isin(self.owners, rows)
        return np.isin(rows, self.owners[mine][among(self.keys[mine], keys)])


@dataclass(frozen=True)
class Census:
    inventory: Inventory
    contents: Contents
    train: np.ndarray
    scored: np.ndarray
    held_out: np.ndarray  # the scored rows, and those of the other held-out split
    split: str  # of the scored rows
    drawn: bool  # whether they were drawn from the data, and not named by it
    skipped: Sequence[int] = ()  # rows that could not be read

    @property
    def trained_keys(self) -> np.ndarray:
        """Without held-out content: a format-1 run may have trained on some, and is still scored as it was."""
        keys = self.contents.of(self.train)
        return keys[~among(keys, self.contents.of(self.held_out))]

    def scored_among(self, keys: np.ndarray) -> np.ndarray:
        """The scored rows that hold any of `keys`, which may come from other data."""
        found = self.contents.holding(self.scored, keys)
        if self.contents.images:  # which key a file gets depends on the files beside it
            paths = [self.contents.images[row] for row in self.scored]
            found |= among(glance_keys(paths), keys) | among(whole_keys(paths), keys)
        for others in self.contents.aliases:
            found |= among(others[self.scored], keys)
        return self.scored[found]
