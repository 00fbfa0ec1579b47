"""Encoding a whole split, and reading it back in blocks of bounded size."""

import tempfile
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from moco.data.source import Items
from moco.distributed.collectives import gather_shares, my_share, rank, world_size
from moco.evaluation.polling import Poll, never
from moco.models.encoder import Encoder
from moco.system.files import cache_folder
from moco.system.printing import Ticker

_IN_MEMORY_BYTES = 1 << 28
_BLOCK_ELEMENTS = 1 << 23
# Of one batch. A processor is fastest on what fits its cache.
_CPU_VALUES, _CPU_TOKENS = 1 << 17, 1 << 10
_GPU_ROWS, _GPU_TOKENS = 256, 1 << 14


def allocate(count: int, width: int) -> Tensor:
    """Large tables of features live in a nameless file, which the system pages in and out."""
    if 4 * count * width <= _IN_MEMORY_BYTES:
        return torch.empty(count, width)
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        for rows in row_ranges(count, width):  # written out, so that a full disk is an error here and no crash later
            file.write(bytes(4 * width * len(range(count)[rows])))
        file.flush()
        return torch.from_numpy(np.memmap(file, np.float32, "r+", shape=(count, width)))


def taken(features: Tensor, rows: np.ndarray) -> Tensor:
    return torch.index_select(features, 0, torch.from_numpy(rows), out=allocate(len(rows), features.shape[1]))


def row_ranges(count: int, width: int) -> Iterator[slice]:
    each = max(1, min(1 << 16, _BLOCK_ELEMENTS // width))
    return (slice(start, start + each) for start in range(0, count, each))


def blocks(features: Tensor, device: torch.device, poll: Poll = never) -> Iterator[tuple[slice, Tensor]]:
    for rows in row_ranges(*features.shape):
        poll()
        yield rows, features[rows].to(device)


def _batches(items: Items, values: int, device: torch.device) -> Iterator[np.ndarray]:
    """Rows for all ranks together. `values` are those of one input."""
    on_cpu = device.type == "cpu"
    if items.lengths is None:
        each = world_size() * (min(max(_CPU_VALUES // values, 32), 4096) if on_cpu else _GPU_ROWS)
        yield from np.split(np.arange(items.count), range(each, items.count, each))
        return
    # Like lengths go together, and the longest first, so that a want of memory shows at once.
    lengths = items.lengths()
    left, tokens = np.argsort(-lengths, kind="stable"), _CPU_TOKENS if on_cpu else _GPU_TOKENS
    while len(left):
        each = world_size() * max(1, tokens // max(1, lengths[left[0]]))
        yield left[:each]
        left = left[each:]


def encode_items(encoder: Encoder, items: Items, layer: str, poll: Poll = never) -> Tensor:
    """Features (N, F) on the CPU of rank 0; other ranks get no rows. Each item is encoded once, by one rank."""

    def read(rows: np.ndarray) -> tuple[np.ndarray, Tensor | None]:
        return rows, items.read(mine) if len(mine := rows[my_share(len(rows))]) else None

    training = encoder.training
    encoder.eval()
    try:
        trial = encoder.embed(first := items.read(np.arange(1)), items.view, layer)
        features = allocate(items.count if rank() == 0 else 0, trial.shape[1])
        batches, ticker = map(read, _batches(items, first.numel(), trial.device)), Ticker("Encoding", items.count)
        batch = next(batches, None)
        while batch:
            poll()
            rows, inputs = batch
            part = trial[:0] if inputs is None else encoder.embed(inputs, items.view, layer)
            batch = next(batches, None)  # read while a GPU is at work
            joined = gather_shares(part, len(rows))
            if rank() == 0:
                features[rows] = joined.cpu()
            ticker.advance(len(rows))
        return features
    finally:
        encoder.train(training)
