"""A 64-bit key for the content of a text, an array or a file. Saved runs hold these keys: never change them."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any

import numpy as np

_GLANCE = 4096  # bytes, from the middle of a file and again from its end
_FILES_AT_ONCE = 1024
_THREADS = 8  # they wait for the disk, not for a core


def _joined(digests: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digest[:8] for digest in digests), dtype="<u8").copy()


def keys_of(contents: Iterable[Any]) -> np.ndarray:
    """For bytes, or contiguous arrays."""
    return _joined(sha256(content).digest() for content in contents)


def text_keys(texts: Iterable[str]) -> np.ndarray:
    return keys_of(text.encode(errors="surrogateescape") for text in texts)


def _glance(file: int) -> bytes:
    size = os.fstat(file).st_size
    if size <= 2 * _GLANCE:
        return sha256(os.read(file, size)).digest()
    parts = (os.pread(file, _GLANCE, start) for start in ((size - _GLANCE) // 2, size - _GLANCE))
    return sha256(b"".join([b"%d" % size, *parts])).digest()


def _whole(file: int) -> bytes:
    digest = sha256()
    while block := os.read(file, 1 << 20):
        digest.update(block)
    return digest.digest()


def _file_keys(paths: Sequence[str], digest: Callable[[int], bytes]) -> np.ndarray:
    def one(path: str) -> bytes:
        try:
            file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                return digest(file)
            finally:
                os.close(file)
        except OSError:  # whoever decodes the file refuses or skips it
            return sha256(os.fsencode(os.path.basename(path))).digest()

    def several(start: int) -> np.ndarray:
        return _joined(map(one, paths[start : start + _FILES_AT_ONCE]))

    with ThreadPoolExecutor(_THREADS) as pool:
        return np.concatenate([_joined([]), *pool.map(several, range(0, len(paths), _FILES_AT_ONCE))])


def glance_keys(paths: Sequence[str]) -> np.ndarray:
    """From each file's size and 8 KB of it. Equal files have equal keys, but so may others."""
    return _file_keys(paths, _glance)


def whole_keys(paths: Sequence[str]) -> np.ndarray:
    return _file_keys(paths, _whole)


def file_keys(paths: Sequence[str], glances: np.ndarray) -> np.ndarray:
    """Equal only for equal files. Those that look alike at a glance are read whole."""
    _, kind, counts = np.unique(glances, return_inverse=True, return_counts=True)
    keys, alike = glances.copy(), np.flatnonzero(counts[kind] > 1)
    keys[alike] = whole_keys([paths[row] for row in alike.tolist()])
    return keys


def numbered(*views: np.ndarray) -> np.ndarray | None:
    """`Source.content`, from the keys of each view."""
    keys = np.stack(views, 1)
    distinct, numbers = np.unique(keys, return_inverse=True)
    return None if len(distinct) == keys.size else numbers.reshape(keys.shape).astype(np.int64)
