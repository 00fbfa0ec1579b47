"""Random numbers as a hash of what they are for. With no state, any draw can be made again, on any rank."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """Independent uses of one seed. Saved runs replay their views from these numbers: never change them."""

    ORDER = 1
    VIEW = 2
    SHUFFLE = 3
    SAMPLE = 4
    PRIORITY = 5
    SUBSET = 6
    TASKS = 7
    DESCRIPTIONS = 8
    FOREIGN = 9
    CLASSES = 10
    CORPUS = 11


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def hashed(*parts: int | np.ndarray) -> np.ndarray:
    """A uint64 for each element of the parts, broadcast together."""
    state = np.zeros(1, dtype=np.uint64)
    for part in parts:
        state = _mix(state ^ np.atleast_1d(part).astype(np.uint64))
    return state


def uniform(seeds: np.ndarray, count: int) -> np.ndarray:
    """(N, count) numbers in [0, 1): a row depends on its own seed alone."""
    return (hashed(seeds[:, None], np.arange(count)) >> np.uint64(11)) / 2.0**53


def permutation(count: int, *parts: int) -> np.ndarray:
    return np.argsort(hashed(*parts, np.arange(count)))


def subset(count: int, limit: int | None) -> np.ndarray:
    """At most `limit` of `count` indices, ascending. The draw is the same for every seed."""
    if limit is None or limit >= count:
        return np.arange(count)
    return np.sort(np.argpartition(hashed(Stream.SUBSET, count, np.arange(count)), limit)[:limit])
