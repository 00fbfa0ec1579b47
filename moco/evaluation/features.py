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

_IN_MEMORY_BYTES = 1 << 28
_BLOCK_ELEMENTS = 1 << 23
_BATCH = 256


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


def encode_items(encoder: Encoder, items: Items, layer: str, poll: Poll = never) -> Tensor:
    """Features (N, F) on the CPU of rank 0; other ranks get no rows. Each item is encoded once, by one rank."""
    training = encoder.training
    encoder.eval()
    try:
        width = encoder.embed(items.read(np.arange(1)), items.view, layer).shape[1]
        device = next(encoder.parameters()).device
        features = allocate(items.count if rank() == 0 else 0, width)
        each = _BATCH * world_size()
        order = np.arange(items.count) if items.lengths is None else np.argsort(items.lengths, kind="stable")
        for start in range(0, items.count, each):
            poll()
            rows = order[start : start + each]
            mine = rows[my_share(len(rows))]
            part = (
                encoder.embed(items.read(mine), items.view, layer)
                if len(mine)
                else torch.empty(0, width, device=device)
            )
            joined = gather_shares(part, len(rows))
            if rank() == 0:
                features[rows] = joined.cpu()
        return features
    finally:
        encoder.train(training)
