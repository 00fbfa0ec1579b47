"""The fast InfoNCE's pass over the negatives, a tile at a time: in plain PyTorch, or by the kernel on a GPU."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moco.losses.logits import Temperature, unit
from moco.system.kernels import trusted
from moco.system.private import dot_rows

Keep = Callable[[Tensor, slice], Tensor]  # (similarities of some queries, their rows) -> which negatives count
_CPU_TILE_ELEMENTS = 1 << 19
_GPU_TILE_ELEMENTS = 1 << 24
_BLOCK_ELEMENTS = 1 << 21
_KERNEL_MAX_DIM = 1024


class Softmax(NamedTuple):
    """Each query's softmax over its negatives. A query with none has −∞, 0 and −∞."""

    log_sum: Tensor  # (B,) log-sum-exp of the logits
    mean: Tensor  # (B, D) softmax-weighted mean negative
    largest: Tensor  # (B,) largest logit


def finish(peak: Tensor, mass: Tensor, weighted: Tensor) -> Softmax:
    """From running sums in base 2, each relative to the row's `peak`."""
    empty = mass == 0
    largest = (peak * math.log(2)).masked_fill(empty, -math.inf)
    return Softmax(largest + mass.log(), weighted / mass.masked_fill(empty, 1)[:, None], largest)


def row_blocks(rows: int, columns: int) -> list[slice]:
    """Slices of rows small enough that a block of similarities has a bounded size."""
    each = max(1, _BLOCK_ELEMENTS // max(1, columns))
    return [slice(start, start + each) for start in range(0, rows, each)]


def _id_mask(ids: Tensor, negative_ids: Tensor) -> Callable[[Tensor, slice], None]:
    if not ids.is_cpu:

        def compare_all(logits: Tensor, tile: slice) -> None:
            logits.masked_fill_((ids[:, None] == negative_ids[tile]) & (ids[:, None] >= 0), -math.inf)

        return compare_all

    # Few stored ids occur in the batch, so only their columns are compared.
    own, stored = ids.numpy(), negative_ids.numpy()
    occurs = np.isin(stored, own[own >= 0])

    def compare_few(logits: Tensor, tile: slice) -> None:
        columns = np.flatnonzero(occurs[tile])
        rows, which = np.nonzero(own[:, None] == stored[tile][columns])
        logits.numpy()[rows, columns[which]] = -math.inf

    return compare_few


@cache
def _keep_tiles_in_the_heap() -> None:
    """Until it has seen a large block freed, glibc returns each tile to the kernel, which doubles the time."""
    torch.empty(8 * _CPU_TILE_ELEMENTS)


def column_blocks(queries: Tensor, count: int) -> Iterator[slice]:
    """Slices of `count` negatives whose logits fit a cache."""
    _keep_tiles_in_the_heap()
    width = max(256, (_CPU_TILE_ELEMENTS if queries.is_cpu else _GPU_TILE_ELEMENTS) // len(queries))
    return (slice(start, min(count, start + width)) for start in range(0, count, width))


def by_columns(
    queries: Tensor,
    negatives: Tensor,
    ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    weights: Tensor | None = None,
    filled: Tensor | None = None,
) -> Softmax:
    """`queries` are already divided by the temperature. Only the first `filled` negatives count."""
    count = len(negatives)
    if filled is not None and filled.is_cpu:  # reading it costs nothing
        count, filled = int(filled), None
    scaled = queries * math.log2(math.e)  # exp2 is several times faster than exp on a CPU
    mask = _id_mask(ids, negative_ids) if ids is not None and negative_ids is not None else None
    peak = torch.full_like(scaled[:, 0], torch.finfo(scaled.dtype).min)
    mass, weighted = torch.zeros_like(peak), torch.zeros_like(scaled)
    for tile in column_blocks(queries, count):
        rows = negatives[tile].to(scaled.dtype)
        if weights is not None:
            rows = rows * weights[tile, None].to(rows.dtype)
        logits = dot_rows(scaled, rows)  # (B, width)
        if mask:
            mask(logits, tile)
        if filled is not None:
            logits.masked_fill_(torch.arange(tile.start, tile.stop, device=logits.device) >= filled, -math.inf)
        previous, peak = peak, torch.maximum(peak, logits.amax(1))
        shrink = (previous - peak).exp2_()
        terms = logits.sub_(peak[:, None]).exp2_()
        mass = terms.sum(1).addcmul_(mass, shrink)
        weighted = dot_rows(terms, rows.T).addcmul_(weighted, shrink[:, None])
        del logits, terms  # so that the next tile reuses this memory, still in the cache
    return finish(peak, mass, weighted)


def by_rows(
    queries: Tensor, negatives: Tensor, temperature: Temperature, keep: Keep, weights: Tensor | None
) -> Softmax:
    """For choices such as mining, which must see a query's whole row of similarities."""
    parts = []
    negatives = negatives.to(queries.dtype)
    for rows in row_blocks(len(queries), len(negatives)):
        similarity = dot_rows(queries[rows], negatives)
        kept = keep(similarity, rows)
        logits = similarity * (math.log2(math.e) / temperature * (1 if weights is None else weights))
        peak = logits.masked_fill_(~kept, -math.inf).amax(1).clamp_min(torch.finfo(logits.dtype).min)
        terms = logits.sub_(peak[:, None]).exp2_()
        parts.append((peak, terms.sum(1), dot_rows(terms if weights is None else terms * weights, negatives.T)))
    return finish(*map(torch.cat, zip(*parts)))


def _precision(half: bool) -> str:
    if half:
        return "fp16"
    return "tf32x3" if torch.get_float32_matmul_precision() == "highest" else "tf32"


def kernel_trial(
    device: torch.device, dim: int, precision: str, masked: bool, weighted: bool
) -> tuple[Softmax, Softmax]:
    """The kernel's pass and the plain one in float64, over a queue that is partly filled."""
    from moco.losses.kernel import fused

    random = torch.Generator().manual_seed(0)
    queries, negatives = (unit(torch.randn(rows, dim, generator=random)).to(device) for rows in (70, 700))
    ids, negative_ids = (torch.randint(-1, 5, (rows,), generator=random).to(device) for rows in (70, 700))
    weights = torch.rand(700, generator=random).to(device) if weighted else None
    rest = (ids if masked else None, negative_ids if masked else None, weights, torch.full((), 601, device=device))
    return fused(queries * 14, negatives, *rest, precision), by_columns(queries.double() * 14, negatives, *rest)


@torch.library.custom_op("moco::softmax_pass", mutates_args=())
def softmax_pass(
    queries: Tensor,
    negatives: Tensor,
    ids: Tensor | None,
    negative_ids: Tensor | None,
    weights: Tensor | None,
    filled: Tensor | None,
    half: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """`by_columns` as one operator, which `torch.compile` does not trace into."""
    dim, precision = queries.shape[1], _precision(half)
    fits = len(negatives) and dim <= _KERNEL_MAX_DIM and max(queries.itemsize, negatives.itemsize) == 4
    if fits and trusted("InfoNCE", kernel_trial, queries.device, dim, precision, ids is not None, weights is not None):
        from moco.losses.kernel import fused

        return fused(queries, negatives, ids, negative_ids, weights, filled, precision)
    return by_columns(queries, negatives, ids, negative_ids, weights, filled)


@softmax_pass.register_fake
def _(queries: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return queries.new_empty(queries.shape[0]), queries.new_empty(queries.shape), queries.new_empty(queries.shape[0])
