"""`tiles.by_columns` as one Triton kernel. The queue is split among programs, since a batch alone fills few."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from moco.losses.tiles import Softmax, finish

BLOCK_QUERIES = {"tf32": 64, "tf32x3": 32}  # by precision: three products take more shared memory
BLOCK_NEGATIVES = 32
_PROGRAMS = 512


@triton.jit(do_not_specialize=["count", "span"])
def softmax_kernel(  # type: ignore[no-untyped-def]
    queries, negatives, ids, negative_ids, weights, peaks, masses, sums, batch, count, dim, span,
    MASKED: tl.constexpr, WEIGHTED: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    split = tl.program_id(1)
    features = tl.arange(0, WIDTH)
    in_batch = (rows[:, None] < batch) & (features[None, :] < dim)
    query = tl.load(queries + rows[:, None] * dim + features[None, :], mask=in_batch, other=0.0)
    if MASKED:
        own = tl.load(ids + rows, mask=rows < batch, other=-1)
    peak = tl.full([ROWS], -3.0e38, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, WIDTH], tl.float32)
    for offset in range(0, span, COLUMNS):
        columns = (split * span + offset + tl.arange(0, COLUMNS)).to(tl.int64)
        stored = columns < count
        in_queue = stored[:, None] & (features[None, :] < dim)
        tile = tl.load(negatives + columns[:, None] * dim + features[None, :], mask=in_queue, other=0.0)
        if WEIGHTED:
            tile *= tl.load(weights + columns, mask=stored, other=0.0)[:, None]
        logits = tl.where(stored[None, :], tl.dot(query, tl.trans(tile), input_precision=PRECISION), float("-inf"))
        if MASKED:
            theirs = tl.load(negative_ids + columns, mask=stored, other=-1)
            logits = tl.where((own[:, None] == theirs[None, :]) & (own[:, None] >= 0), float("-inf"), logits)
        higher = tl.maximum(peak, tl.max(logits, 1))
        shrink = tl.exp2(peak - higher)
        terms = tl.exp2(logits - higher[:, None])
        mass = mass * shrink + tl.sum(terms, 1)
        weighted = tl.dot(terms, tile, weighted * shrink[:, None], input_precision=PRECISION)
        peak = higher
    out = split * batch + rows
    tl.store(peaks + out, peak, mask=rows < batch)
    tl.store(masses + out, mass, mask=rows < batch)
    tl.store(sums + out[:, None] * dim + features[None, :], weighted, mask=in_batch)


def fused(
    queries: Tensor, negatives: Tensor, ids: Tensor | None, negative_ids: Tensor | None, weights: Tensor | None
) -> Softmax:
    (batch, dim), count = queries.shape, len(negatives)
    precision = "tf32x3" if torch.get_float32_matmul_precision() == "highest" else "tf32"
    blocks = triton.cdiv(batch, BLOCK_QUERIES[precision])
    span = max(8, triton.cdiv(count * blocks, _PROGRAMS * BLOCK_NEGATIVES)) * BLOCK_NEGATIVES
    splits = triton.cdiv(count, span)
    peaks, masses = queries.new_empty(splits, batch), queries.new_empty(splits, batch)
    sums = queries.new_empty(splits, batch, dim)
    inputs = (queries * math.log2(math.e), negatives, ids, negative_ids, weights)
    softmax_kernel[blocks, splits](
        *(tensor if tensor is None else tensor.contiguous() for tensor in inputs),
        peaks, masses, sums, batch, count, dim, span,
        MASKED=ids is not None, WEIGHTED=weights is not None,
        PRECISION=precision, ROWS=BLOCK_QUERIES[precision], COLUMNS=BLOCK_NEGATIVES,
        WIDTH=max(16, triton.next_power_of_2(dim)), num_stages=2,
    )  # fmt: skip
    peak = peaks.amax(0)
    shrink = (peaks - peak).exp2_()
    return finish(peak, (masses * shrink).sum(0), (sums * shrink[..., None]).sum(0))
