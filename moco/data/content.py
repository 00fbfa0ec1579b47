"""A 64-bit key for the content of a text, an array or a file. Saved runs hold these keys: never change them."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from hashlib import file_digest, sha256
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moco.errors import MocoError
from moco.system.files import atomic, cache_folder

_GLANCE = 4096  # bytes, from the middle of a file and again from its end
_FILES_AT_ONCE = 1024
_CACHED_FROM = 10_000  # files
_THREADS = 8  # they wait for the disk, not for a core


def _joined(digests: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digest[:8] for digest in digests), dtype="<u8").copy()


def keys_of(contents: Iterable[Any]) -> np.ndarray:
    """For bytes, or contiguous arrays."""
    return _joined(sha256(content).digest() for content in contents)


def text_keys(texts: Iterable[str]) -> np.ndarray:
    return keys_of(text.encode(errors="surrogateescape") for text in texts)


def _glance_at(size: int, read: Callable[[int, int], bytes]) -> bytes:
    """`read` takes a count of bytes and where they start."""
    if size <= 2 * _GLANCE:
        return sha256(read(size, 0)).digest()
    parts = [read(_GLANCE, start) for start in ((size - _GLANCE) // 2, size - _GLANCE)]
    return sha256(b"".join([b"%d" % size, *parts])).digest()


def _glance(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return _glance_at(os.fstat(file.fileno()).st_size, partial(os.pread, file.fileno()))


def bytes_keys(content: bytes) -> list[int]:
    """The keys that a file of these bytes has: at a glance, and whole."""
    glance = _glance_at(len(content), lambda count, start: content[start : start + count])
    return _joined([glance, sha256(content).digest()]).tolist()


def _whole(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file_digest(file, sha256).digest()


def _each(digest: Callable[[str], bytes], paths: Sequence[str]) -> np.ndarray:
    def one(path: str) -> bytes:
        try:
            return digest(path)
        except OSError:  # whoever decodes the file refuses or skips it
            return sha256(os.fsencode(os.path.basename(path))).digest()

    def several(start: int) -> np.ndarray:
        return _joined(map(one, paths[start : start + _FILES_AT_ONCE]))

    with ThreadPoolExecutor(_THREADS) as pool:
        return np.concatenate([_joined([]), *pool.map(several, range(0, len(paths), _FILES_AT_ONCE))])


def _state(path: str) -> bytes:
    status = os.stat(path)
    return sha256(b"%b %d %d %d" % (os.fsencode(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).digest()


def state_keys(paths: Sequence[str]) -> np.ndarray:
    """Each changes when its file is touched."""
    return _each(_state, paths)


def _file_keys(paths: Sequence[str], digest: Callable[[str], bytes]) -> np.ndarray:
    """Many files are opened only once: their keys are kept for as long as none of them is touched."""
    if len(paths) < _CACHED_FROM:
        return _each(digest, paths)
    name, state = f"keys{digest.__name__}-{text_keys(paths[:1])[0]:016x}", state_keys(paths)
    with suppress(OSError):
        saved = (cache_folder() / name).read_bytes()
        if saved[:32] == sha256(state.tobytes() + saved[32:]).digest():
            return np.frombuffer(saved[32:], dtype="<u8").copy()
    keys = _each(digest, paths)
    with suppress(OSError, MocoError), atomic(cache_folder() / name) as file:
        file.write(sha256(state.tobytes() + keys.tobytes()).digest() + keys.tobytes())
    return keys


def glance_keys(paths: Sequence[str]) -> np.ndarray:
    """From each file's size and 8 KB of it. Equal files have equal keys, but so may others."""
    return _file_keys(paths, _glance)


def whole_keys(paths: Sequence[str]) -> np.ndarray:
    return _file_keys(paths, _whole)


def repeated(keys: np.ndarray) -> np.ndarray:
    """Whether each occurs more than once."""
    ordered = np.sort(keys)
    return among(keys, ordered[1:][ordered[1:] == ordered[:-1]])


def file_keys(paths: Sequence[str], glances: np.ndarray) -> np.ndarray:
    """Equal only for equal files. Those that look alike at a glance are read whole."""
    keys, alike = glances.copy(), np.flatnonzero(repeated(glances))
    keys[alike] = whole_keys([paths[row] for row in alike.tolist()])
    return keys


def among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.isin`, which is several times slower on millions of scattered keys."""
    return pc.is_in(pa.array(keys), pa.array(others)).to_numpy(zero_copy_only=False)


def numbered(*views: np.ndarray) -> np.ndarray | None:
    """`Source.content`, from the keys of each view."""
    keys = np.stack(views, 1)
    distinct, numbers = np.unique(keys, return_inverse=True)
    return None if len(distinct) == keys.size else numbers.reshape(keys.shape).astype(np.int64)
