"""Grouped BatchNorm in Triton, with the shortcut and the ReLU that may follow it.

The input is read as (group, row, channel), which is the channels-last layout. Either pass is three kernels. The first
leaves two sums for each span of rows, the second turns a channel's sums into statistics, and the third applies them.
The shapes are arguments, so that all layers of a network share a few compiled kernels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moco.models.grouped_norm import channels_last

_PROGRAMS = 1024  # that sum: a few for each multiprocessor
_TILES = 8  # for each of them at least, or adding up its lanes would cost more than reading


def layout(channels: int) -> dict[str, int]:
    width = min(64, triton.next_power_of_2(channels))
    return {"WIDTH": width, "ROWS": 2048 // width, "num_warps": 4}


@triton.jit
def _place(channels, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's part of its group's rows, its channels, and where their statistics are."""
    blocks = tl.cdiv(channels, WIDTH)
    own = tl.program_id(0) % blocks * WIDTH + tl.arange(0, WIDTH)
    return tl.program_id(0) // blocks, own, tl.program_id(1) * channels + own


@triton.jit
def _tile(start, stop, own, count, channels, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    rows = start + tl.arange(0, ROWS)
    places = (tl.program_id(1).to(tl.int64) * count + rows)[:, None] * channels + own[None, :]
    return places, (rows < stop)[:, None] & (own < channels)[None, :]


@triton.jit
def _read(pointers, inside):  # type: ignore[no-untyped-def]
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count", "span"])
def sums_kernel(  # type: ignore[no-untyped-def]
    input, upstream, output, passed, moments, weight, bias, sums, count, span, channels,
    BACKWARD: tl.constexpr, RELU: tl.constexpr, ADDED: tl.constexpr, SPANS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """With x the centred input: Σ x and Σ x², or backwards Σ upstream and Σ upstream · x.

    The centre is the group's mean, or its first row until that is known, so that little cancels.
    """
    part, own, entry = _place(channels, WIDTH)
    real, plane = own < channels, tl.num_programs(1) * channels
    if BACKWARD:
        centre = _read(moments + entry, real)
        gain, shift = _read(weight + own, real) * _read(moments + plane + entry, real), _read(bias + own, real)
    else:
        centre = _read(input + tl.program_id(1).to(tl.int64) * count * channels + own, real)
    first, second = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)
    stop = tl.minimum(count, (part + 1) * span)
    for start in range(part * span, stop, ROWS):
        places, inside = _tile(start, stop, own, count, channels, ROWS)
        centred = tl.where(inside, _read(input + places, inside) - centre[None, :], 0.0)
        factor = centred
        if BACKWARD:
            factor = _read(upstream + places, inside)
            if ADDED:
                factor = tl.where(_read(output + places, inside) > 0, factor, 0.0)
                tl.store(passed + places, factor.to(passed.dtype.element_ty), mask=inside)
            elif RELU:
                factor = tl.where(centred * gain[None, :] + shift[None, :] > 0, factor, 0.0)
        first += factor
        second += factor * centred
    out = sums + (own * tl.num_programs(1) + tl.program_id(1)) * SPANS + part
    tl.store(out, tl.sum(first, 0), mask=real)
    tl.store(out + plane * SPANS, tl.sum(second, 0), mask=real)


@triton.jit(do_not_specialize=["count", "spans", "groups", "tracked"])
def statistics_kernel(  # type: ignore[no-untyped-def]
    input, moments, weight, sums, found, upper, lower, eps, rate, count, spans, groups, tracked,
    BACKWARD: tl.constexpr, GROUPS: tl.constexpr, SPANS: tl.constexpr,
):  # fmt: skip
    """For one channel. `found` (2, G, C) gets means and inverse deviations, and `upper` and `lower` are running ones.

    Backwards, `found` gets the slope and offset of the gradient in x, and they get the weight's and the bias's.
    """
    channel, channels, group, part = tl.program_id(0), tl.num_programs(0), tl.arange(0, GROUPS), tl.arange(0, SPANS)
    real, entry, plane = group < groups, group * channels + channel, groups * channels
    partial = sums + (channel * groups + group)[:, None] * SPANS + part[None, :]
    written = real[:, None] & (part < spans)[None, :]
    first, second = tl.sum(_read(partial, written), 1), tl.sum(_read(partial + plane * SPANS, written), 1)
    if BACKWARD:
        inverse = _read(moments + plane + entry, real)
        share = -tl.load(weight + channel) * inverse / count
        tl.store(found + entry, share * inverse * inverse * second, mask=real)
        tl.store(found + plane + entry, share * first, mask=real)
        tl.store(upper + channel, tl.sum(second * inverse, 0))
        tl.store(lower + channel, tl.sum(first, 0))
    else:
        shift = first / count
        mean = _read(input + group.to(tl.int64) * count * channels + channel, real) + shift
        variance = tl.maximum(second / count - shift * shift, 0.0)
        tl.store(found + entry, mean, mask=real)
        tl.store(found + plane + entry, 1.0 / tl.sqrt(variance + eps), mask=real)
        if tracked > 0:
            average = tl.sum(tl.where(group < tracked, mean, 0.0), 0) / tracked
            unbiased = tl.sum(tl.where(group < tracked, variance, 0.0), 0) / tracked * count / (count - 1)
            tl.store(upper + channel, (1 - rate) * tl.load(upper + channel) + rate * average)
            tl.store(lower + channel, (1 - rate) * tl.load(lower + channel) + rate * unbiased)


@triton.jit(do_not_specialize=["count"])
def apply_kernel(  # type: ignore[no-untyped-def]
    input, other, moments, found, weight, bias, output, count, channels,
    BACKWARD: tl.constexpr, RELU: tl.constexpr, ADDED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """`other` is the shortcut, or backwards the gradient from above."""
    part, own, entry = _place(channels, WIDTH)
    real, plane = own < channels, tl.num_programs(1) * channels
    places, inside = _tile(part * ROWS, count, own, count, channels, ROWS)
    centred = _read(input + places, inside) - _read(moments + entry, real)[None, :]
    gain = (_read(weight + own, real) * _read(moments + plane + entry, real))[None, :]
    result = centred * gain + _read(bias + own, real)[None, :]
    if BACKWARD:
        upstream = _read(other + places, inside)
        if RELU:
            upstream = tl.where(result > 0, upstream, 0.0)
        slope, offset = _read(found + entry, real), _read(found + plane + entry, real)
        result = upstream * gain + centred * slope[None, :] + offset[None, :]
    else:
        if ADDED:
            result += _read(other + places, inside)
        if RELU:
            result = tl.where(result < 0, 0.0, result)  # which keeps a NaN
    tl.store(output + places, result.to(output.dtype.element_ty), mask=inside)


class _Pass:
    def __init__(self, input: Tensor, weight: Tensor, bias: Tensor, groups: int) -> None:
        self.input, self.affine, self.groups, self.channels = channels_last(input), (weight, bias), groups, len(weight)
        self.tile, self.count = layout(self.channels), input.numel() // (groups * self.channels)
        self.blocks, self.padded = triton.cdiv(self.channels, self.tile["WIDTH"]), triton.next_power_of_2(groups)
        self.found = weight.new_empty(2, groups, self.channels)

    def measure(
        self,
        backward: tuple[Tensor, Tensor | None, Tensor | None, Tensor] | None,
        written: tuple[Tensor, Tensor],
        relu: bool = False,
        tracked: int = 0,
        rate: float = 0.0,
        eps: float = 0.0,
    ) -> None:
        """`backward` is the first kernel's `upstream`, `output`, `passed` and `moments`."""
        most, rows, given = max(1, _PROGRAMS // self.padded), self.tile["ROWS"], backward or (None,) * 4
        span = max(_TILES, triton.cdiv(self.count, triton.cdiv(most, self.blocks) * rows)) * rows
        spans, sums = triton.cdiv(self.count, span), self.found.new_empty(2, self.channels, self.groups, most)
        sums_kernel[spans * self.blocks, self.groups](
            self.input, *given, *self.affine, sums, self.count, span, self.channels,
            BACKWARD=bool(backward), RELU=relu, ADDED=given[1] is not None, SPANS=most, **self.tile,
        )  # fmt: skip
        statistics_kernel[self.channels,](
            self.input, given[3], self.affine[0], sums, self.found, *written, eps, rate,
            self.count, spans, self.groups, tracked, BACKWARD=bool(backward), GROUPS=self.padded, SPANS=most,
        )  # fmt: skip

    def apply(self, other: Tensor | None, moments: Tensor, backward: bool, relu: bool) -> Tensor:
        output = torch.empty_like(self.input)
        apply_kernel[triton.cdiv(self.count, self.tile["ROWS"]) * self.blocks, self.groups](
            self.input, other, moments, self.found, *self.affine, output, self.count, self.channels,
            BACKWARD=backward, RELU=relu, ADDED=other is not None, **self.tile,
        )  # fmt: skip
        return output


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    shortcut: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    groups: int,
    tracked: int,
    rate: float,
    eps: float,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    run = _Pass(input, weight, bias, groups)
    if running_mean is None or running_var is None:
        running_mean, running_var, tracked = weight, bias, 0  # only so that the same compiled kernel serves
    run.measure(None, (running_mean, running_var), tracked=tracked, rate=rate, eps=eps)
    return run.apply(None if shortcut is None else channels_last(shortcut), run.found, False, relu), run.found


def backward(
    upstream: Tensor, input: Tensor, weight: Tensor, bias: Tensor, moments: Tensor, output: Tensor | None, added: bool
) -> list[Tensor]:
    run, upstream = _Pass(input, weight, bias, moments.shape[1]), channels_last(upstream)
    affine, relu = (torch.empty_like(weight), torch.empty_like(bias)), output is not None and not added
    passed = torch.empty_like(run.input) if added else None
    run.measure((upstream, output if added else None, passed, moments), affine, relu)
    gradient = run.apply(upstream if passed is None else passed, moments, True, relu)
    return [gradient, *affine, *([] if passed is None else [passed])]
