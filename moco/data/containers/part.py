"""One file of a container: an index with a row for each sample, and random access to them."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from moco.data.content import bytes_keys
from moco.data.readers import stored
from moco.data.readers.sample import Packed, Sample
from moco.errors import MocoError

_ENCODED = pa.schema(
    {
        "offset": pa.int64(),
        "size": pa.int64(),
        "glance": pa.uint64(),
        "whole": pa.uint64(),
        "bands": pa.int16(),
        "deep": pa.bool_(),
    }
)


@dataclass(frozen=True)
class Part:
    """The index may have `label` and `split` as text, `name`, and the `folder` that a sample was packed from.

    Packed samples have their keys (`glance`, `whole`), their `bands` (0 where unknown) and whether they are `deep`.
    Samples that are files have their `path` and the table's `line` instead.
    """

    path: Path
    index: pa.Table
    sample: Callable[[int], Sample]
    member: str = ""  # where the file holds several arrays
    unread: dict[str, int] = field(default_factory=dict)  # what else it holds, and how much of each


def _described(offset: int, content: bytes) -> dict[str, Any]:
    bands, deep = 0, False
    with suppress(MocoError), stored.opened(Packed("", lambda: content)) as image:  # whoever decodes it will refuse it
        bands, deep = image.bands, image.deep
    return dict(zip(_ENCODED.names, (offset, len(content), *bytes_keys(content), bands, deep)))


def index_of(images: Iterable[tuple[int, bytes]]) -> pa.Table:
    """From the offset and the bytes of each encoded image."""
    rows, batches = (_described(*image) for image in images), []
    while batch := list(islice(rows, 1 << 14)):
        batches.append(pa.RecordBatch.from_pylist(batch, _ENCODED))
    return pa.Table.from_batches(batches, _ENCODED).combine_chunks()


def byte_ranges(path: Path, index: pa.Table, name: Callable[[int], str]) -> Callable[[int], Sample]:
    """The file is opened for each read, so that any number of shards and threads need no handles."""
    offsets, sizes, then = index["offset"].to_numpy(), index["size"].to_numpy(), path.stat()

    def load(row: int) -> bytes:
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            now = os.fstat(file.fileno())
            if (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns):
                return os.pread(file.fileno(), sizes[row], offsets[row])
        raise MocoError(f"{path} has changed or gone since it was opened. Restore it, and run the same command.")

    return lambda row: Packed(name(row), partial(load, row))
