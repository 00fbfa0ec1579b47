"""A 64-bit key for the content of a text, an array or a file. Saved runs hold these keys: never change them."""

from collections.abc import Iterable
from hashlib import sha256
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def key_of(content: Any) -> int:
    """For bytes, or a contiguous array."""
    return int.from_bytes(sha256(content).digest()[:8], "little")


def keys_of(contents: Iterable[Any]) -> np.ndarray:
    return np.fromiter((sha256(content).digest()[:8] for content in contents), "V8").view("<u8")


def text_keys(texts: Iterable[str]) -> np.ndarray:
    return keys_of(text.encode(errors="surrogateescape") for text in texts)


def cell_keys(cells: pa.ChunkedArray) -> np.ndarray:
    """`text_keys` of a column, a chunk at a time and without making its strings."""
    keys = [np.empty(0, np.uint64)]
    for chunk in filter(len, cells.chunks):
        coded = chunk.dictionary_encode()
        _, offsets, text = coded.dictionary.buffers()
        ends, content = np.frombuffer(offsets, np.int32, len(coded.dictionary) + 1).tolist(), memoryview(text or b"")
        keys.append(keys_of(content[start:end] for start, end in pairwise(ends))[coded.indices.to_numpy()])
    return np.concatenate(keys)


def among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.isin`, which is several times slower on millions of scattered keys."""
    return pc.is_in(pa.array(keys), pa.array(others)).to_numpy(zero_copy_only=False)


def unique(*parts: np.ndarray) -> np.ndarray:
    """`np.unique` of all parts. NumPy's own hashes, and is far slower on a million different values."""
    ordered = np.concatenate(parts)
    ordered.sort()
    first = np.ones(len(ordered), bool)
    first[1:] = ordered[1:] != ordered[:-1]
    return ordered[first]


def numbered(*views: np.ndarray) -> np.ndarray | None:
    """`Source.content`, from the keys of each view."""
    distinct = unique(*views)
    if len(distinct) == sum(map(len, views)):
        return None
    numbers = np.empty((len(views[0]), len(views)), np.int64)
    for view, keys in enumerate(views):
        order = np.argsort(keys)  # a search in order stays in the cache
        numbers[order, view] = np.searchsorted(distinct, keys[order])
    return numbers


def fingerprint(*parts: Any) -> str:
    digest = sha256()
    for part in parts:
        digest.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else ascii(part).encode())
    return digest.hexdigest()[:16]
