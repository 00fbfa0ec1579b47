"""Training files that are lost once a run has begun. Their samples keep their ids, and show a neighbouring file."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from moco.data.readers.sample import Sample
from moco.data.readers.stored import BadImage

log = logging.getLogger("moco")
T = TypeVar("T")
_REACH = 8  # where this many files in a row are lost, more is wrong than a stand-in should hide


class StandIns:
    """Only the rows in `replaceable` have or are a stand-in, so nothing held out is ever one.

    A stand-in is from the same folder and so of the same class, or else has the same number in `groups`.
    """

    def __init__(
        self, paths: Sequence[Sample], replaceable: Sequence[int] = (), groups: np.ndarray | None = None
    ) -> None:
        self.paths, self.replaceable, self.groups, self.lost = paths, set(replaceable), groups, set[int]()

    def _neighbours(self, row: int) -> list[Sample]:
        """The nearest first."""
        if self.groups is not None:  # rows may be in any order
            alike = np.flatnonzero(self.groups == self.groups[row])
            nearest = alike[np.argsort(np.abs(alike - row), kind="stable")[1 : 2 * _REACH + 1]]
            return [self.paths[other] for other in nearest if other in self.replaceable]
        near = sorted(self.replaceable.intersection(range(row - _REACH, row + _REACH + 1)) - {row})
        paths = [self.paths[other] for other in sorted(near, key=lambda other: abs(other - row))]
        return [path for path in paths if os.path.dirname(str(path)) == os.path.dirname(str(self.paths[row]))]

    def read(self, action: Callable[[Sample], T], row: int) -> T:
        try:
            return action(self.paths[row])
        except BadImage as error:
            if not self.replaceable:
                raise
            what = str(error).splitlines()[0]
            if row not in self.replaceable:
                raise BadImage(f"{what} It is held out, so no file may stand in for it. Restore it.") from error
            for path in self._neighbours(int(row)):
                with suppress(BadImage):
                    result = action(path)
                    if row not in self.lost:
                        self.lost.add(row)
                        log.warning("%s %s stands in for it.", what, path)
                    return result
            raise BadImage(f"{what} No file near it can stand in. Restore them.") from error
