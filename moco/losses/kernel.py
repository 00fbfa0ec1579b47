"""`tiles.by_columns` as one Triton kernel. The queue is split among programs, since a batch alone fills few.

Sums are float32 whatever the operands. For unit vectors float16 keeps what TF32 does: both have ten mantissa bits.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from moco.losses.tiles import Softmax, finish

_PROGRAMS = 256


def layout(dim: int, precision: str) -> dict[str, int | str]:
    """Tiles that fit the shared memory of a consumer card. Features wider than a tile are taken in chunks."""
    width = min(max(16, triton.next_power_of_2(dim)), 128)
    rows, columns = {"fp16": (128, 64), "tf32": (64, 32), "tf32x3": (32, 32)}[precision]
    if dim > width:
        rows, columns = min(rows, 64), 32
    return {
        **{"PRECISION": precision, "ROWS": rows, "COLUMNS": columns, "WIDTH": width, "DIM": dim},
        **{"num_warps": 8 if rows == 128 else 4, "num_stages": 2},
    }


@triton.jit
def _load(table, rows, present, features, DIM: tl.constexpr):  # type: ignore[no-untyped-def]
    inside = present[:, None] & (features[None, :] < DIM)
    return tl.load(table + rows[:, None] * DIM + features[None, :], mask=inside, other=0.0)


@triton.jit
def _dot(left, right, onto, PRECISION: tl.constexpr):  # type: ignore[no-untyped-def]
    if PRECISION == "fp16":
        result = tl.dot(left.to(tl.float16), right.to(tl.float16), onto)
    else:
        result = tl.dot(left.to(tl.float32), right.to(tl.float32), onto, input_precision=PRECISION)
    return result


@triton.jit(do_not_specialize=["batch", "span"])
def softmax_kernel(  # type: ignore[no-untyped-def]
    queries, negatives, ids, negative_ids, weights, filled, peaks, masses, sums, batch, span,
    MASKED: tl.constexpr, WEIGHTED: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    split, in_batch = tl.program_id(1), rows < batch
    features = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)  # this program's part of the weighted sum
    if DIM <= WIDTH:
        query = _load(queries, rows, in_batch, features, DIM)
    if MASKED:
        own = tl.load(ids + rows, mask=in_batch, other=-1)
    peak = tl.full([ROWS], -3.0e38, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, WIDTH], tl.float32)
    stop = tl.minimum(tl.load(filled).to(tl.int32), (split + 1) * span)
    for start in range(split * span, stop, COLUMNS):
        columns = (start + tl.arange(0, COLUMNS)).to(tl.int64)
        stored = columns < stop
        tile = _load(negatives, columns, stored, features, DIM)
        logits = tl.zeros([ROWS, COLUMNS], tl.float32)
        if DIM <= WIDTH:
            logits = _dot(query, tl.trans(tile), logits, PRECISION)
        else:
            for first in range(0, DIM, WIDTH // 2):
                chunk = first + tl.arange(0, WIDTH // 2)
                part = _load(negatives, columns, stored, chunk, DIM)
                logits = _dot(_load(queries, rows, in_batch, chunk, DIM), tl.trans(part), logits, PRECISION)
        if WEIGHTED:
            factors = tl.load(weights + columns, mask=stored, other=0.0).to(tl.float32)[None, :]
            logits *= factors
        logits = tl.where(stored[None, :], logits, float("-inf"))
        if MASKED:
            theirs = tl.load(negative_ids + columns, mask=stored, other=-1)
            logits = tl.where((own[:, None] == theirs[None, :]) & (own[:, None] >= 0), float("-inf"), logits)
        higher = tl.maximum(peak, tl.max(logits, 1))
        shrink = tl.exp2(peak - higher)
        terms = tl.exp2(logits - higher[:, None])
        mass = mass * shrink + tl.sum(terms, 1)
        if WEIGHTED:
            terms *= factors
        weighted = _dot(terms, tile, weighted * shrink[:, None], PRECISION)
        peak = higher
    out = split * batch + rows
    if tl.program_id(2) == 0:
        tl.store(peaks + out, peak, mask=in_batch)
        tl.store(masses + out, mass, mask=in_batch)
    tl.store(
        sums + out[:, None] * DIM + features[None, :], weighted, mask=in_batch[:, None] & (features[None, :] < DIM)
    )


def fused(
    queries: Tensor,
    negatives: Tensor,
    ids: Tensor | None,
    negative_ids: Tensor | None,
    weights: Tensor | None,
    filled: Tensor | None,
    precision: str,
) -> Softmax:
    (batch, dim), count = queries.shape, len(negatives)
    tile = layout(dim, precision)
    blocks, chunks = triton.cdiv(batch, tile["ROWS"]), triton.cdiv(dim, tile["WIDTH"])
    span = max(4, triton.cdiv(count * blocks * chunks, _PROGRAMS * tile["COLUMNS"])) * tile["COLUMNS"]
    splits = triton.cdiv(count, span)
    peaks, masses = queries.new_empty(splits, batch), queries.new_empty(splits, batch)
    sums = queries.new_empty(splits, batch, dim)
    filled = torch.full((), count, device=queries.device) if filled is None else filled
    inputs = (queries * math.log2(math.e), negatives, ids, negative_ids, weights, filled)
    with torch.cuda.device_of(queries):
        softmax_kernel[blocks, splits, chunks](
            *(tensor if tensor is None else tensor.contiguous() for tensor in inputs), peaks, masses, sums, batch, span,
            MASKED=ids is not None, WEIGHTED=weights is not None, **tile,
        )  # fmt: skip
    peak = peaks.amax(0)
    shrink = (peaks - peak).exp2_()
    return finish(peak, (masses * shrink).sum(0), (sums * shrink[..., None]).sum(0))
