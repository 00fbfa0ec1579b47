"""Grouped BatchNorm in Triton. The input is read as (group, row, channel), which is the channels-last layout.

Either pass is two kernels over the same grid (group, span of rows, block of channels). The first leaves two sums for
each span. The second adds up its group's spans, and writes its own span of the result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 1024
_SPANS = 64  # in a group, at most


def layout(channels: int) -> dict[str, int]:
    width = min(64, triton.next_power_of_2(channels))
    return {"CHANNELS": channels, "WIDTH": width, "ROWS": 4096 // width}


@triton.jit
def _tile(start, stop, channels, count, CHANNELS: tl.constexpr, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    rows = start + tl.arange(0, ROWS)
    places = (tl.program_id(0).to(tl.int64) * count + rows)[:, None] * CHANNELS + channels[None, :]
    return places, (rows < stop)[:, None] & (channels < CHANNELS)[None, :]


@triton.jit
def _centre(input, moments, channels, count, BACKWARD: tl.constexpr, CHANNELS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Sums are taken about the group's mean, or about its first row until that is known, so that little cancels."""
    if BACKWARD:
        centre = tl.load(moments + tl.program_id(0) * CHANNELS + channels, mask=channels < CHANNELS, other=0.0)
    else:
        first = tl.program_id(0).to(tl.int64) * count * CHANNELS
        centre = tl.load(input + first + channels, mask=channels < CHANNELS, other=0.0).to(tl.float32)
    return centre


@triton.jit(do_not_specialize=["count", "span"])
def sums_kernel(  # type: ignore[no-untyped-def]
    input, upstream, moments, sums, count, span,
    BACKWARD: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """With x the centred input: Σ x and Σ x², or backwards Σ upstream and Σ upstream · x."""
    channels = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    centre = _centre(input, moments, channels, count, BACKWARD, CHANNELS)
    first, second = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)
    stop = tl.minimum(count, (tl.program_id(1) + 1) * span)
    for start in range(tl.program_id(1) * span, stop, ROWS):
        places, inside = _tile(start, stop, channels, count, CHANNELS, ROWS)
        centred = tl.where(
            inside, tl.load(input + places, mask=inside, other=0.0).to(tl.float32) - centre[None, :], 0.0
        )
        factor = centred
        if BACKWARD:
            factor = tl.load(upstream + places, mask=inside, other=0.0).to(tl.float32)
        first += factor
        second += factor * centred
    out = sums + (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * 2 * CHANNELS + channels
    tl.store(out, tl.sum(first, 0), mask=channels < CHANNELS)
    tl.store(out + CHANNELS, tl.sum(second, 0), mask=channels < CHANNELS)


@triton.jit(do_not_specialize=["count", "span"])
def apply_kernel(  # type: ignore[no-untyped-def]
    input, upstream, moments, sums, weight, bias, output, found, eps, count, span,
    BACKWARD: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, SPANS: tl.constexpr,
):  # fmt: skip
    """`found` (2, G, C) gets the mean and inverse deviation, or backwards the gradients of weight and bias."""
    channels, spans = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH), tl.arange(0, SPANS)
    real = channels < CHANNELS
    partial = sums + (tl.program_id(0) * tl.num_programs(1) + spans)[:, None] * 2 * CHANNELS + channels[None, :]
    written = (spans < tl.num_programs(1))[:, None] & real[None, :]
    first = tl.sum(tl.load(partial, mask=written, other=0.0), 0)
    second = tl.sum(tl.load(partial + CHANNELS, mask=written, other=0.0), 0)
    centre = _centre(input, moments, channels, count, BACKWARD, CHANNELS)
    gain = tl.load(weight + channels, mask=real, other=0.0)
    own, plane = tl.program_id(0) * CHANNELS + channels, tl.num_programs(0) * CHANNELS
    if BACKWARD:
        inverse = tl.load(moments + plane + own, mask=real, other=0.0)
        slope = -gain * inverse * inverse * inverse * second / count
        offset = -gain * inverse * first / count
        upper, lower = second * inverse, first
    else:
        shift = first / count
        inverse = 1.0 / tl.sqrt(tl.maximum(second / count - shift * shift, 0.0) + eps)
        centre += shift
        slope, offset = gain * inverse, tl.load(bias + channels, mask=real, other=0.0)
        upper, lower = centre, inverse
    tl.store(found + own, upper, mask=real & (tl.program_id(1) == 0))
    tl.store(found + plane + own, lower, mask=real & (tl.program_id(1) == 0))
    stop = tl.minimum(count, (tl.program_id(1) + 1) * span)
    for start in range(tl.program_id(1) * span, stop, ROWS):
        places, inside = _tile(start, stop, channels, count, CHANNELS, ROWS)
        centred = tl.load(input + places, mask=inside, other=0.0).to(tl.float32) - centre[None, :]
        result = centred * slope[None, :] + offset[None, :]
        if BACKWARD:
            result += tl.load(upstream + places, mask=inside, other=0.0).to(tl.float32) * (gain * inverse)[None, :]
        tl.store(output + places, result.to(output.dtype.element_ty), mask=inside)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def _launch(
    input: Tensor,
    upstream: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    moments: Tensor | None,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor]:
    input, channels = _channels_last(input), len(weight)
    tile, count = layout(channels), input.numel() // (groups * channels)
    blocks = triton.cdiv(channels, tile["WIDTH"])
    span = triton.cdiv(count, min(_SPANS, triton.cdiv(_PROGRAMS, groups * blocks)) * tile["ROWS"]) * tile["ROWS"]
    grid, backward = (groups, triton.cdiv(count, span), blocks), upstream is not None
    sums, found = weight.new_empty(groups, grid[1], 2, channels), weight.new_empty(2, groups, channels)
    output = torch.empty_like(input)
    shared = (input, None if upstream is None else _channels_last(upstream), moments, sums)
    sums_kernel[grid](*shared, count, span, BACKWARD=backward, **tile)
    apply_kernel[grid](*shared, weight, bias, output, found, eps, count, span, BACKWARD=backward, SPANS=_SPANS, **tile)
    return output, found


def forward(input: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    return _launch(input, None, weight, bias, None, groups, eps)


def backward(upstream: Tensor, input: Tensor, weight: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
    return _launch(input, upstream, weight, None, moments, moments.shape[1], 0.0)
