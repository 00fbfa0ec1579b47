"""BatchNorm of equal, consecutive groups as one operator: Triton kernels, or else torch's own for each group.

A ReLU may follow, and a shortcut may be added before that. The kernels then save those passes over memory.
"""

from typing import Any

import torch
from torch import Tensor

from moco.system.device import copy_by_kernel
from moco.system.kernels import trusted


def channels_last(tensor: Tensor) -> Tensor:
    """For any number of dimensions."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


@torch.no_grad()
def track(running_mean: Tensor, running_var: Tensor, means: Tensor, variances: Tensor, count: int, rate: float) -> None:
    """Move running statistics towards the mean of some groups' (G, C), each taken over `count` values."""
    running_mean.lerp_(means.mean(0), rate)
    running_var.lerp_(variances.mean(0) * (count / (count - 1)), rate)


def _plain_forward(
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
    """The output, and (2, G, C) of each group's mean and inverse deviation.

    The first `tracked` groups move the running statistics at `rate`.
    """
    output, moments = torch.empty_like(input), weight.new_empty(2, groups, len(weight))
    for part, *out in zip(input.chunk(groups), output.chunk(groups), *moments):
        torch.native_batch_norm(part, weight, bias, None, None, True, 0.0, eps, out=tuple(out))
    if running_mean is not None and running_var is not None:
        means, inverses = moments[:, :tracked]
        variances = inverses.pow(-2).sub_(eps).clamp_min_(0)
        track(running_mean, running_var, means, variances, input.numel() // (groups * len(weight)), rate)
    if shortcut is not None:
        output += shortcut
    return output.relu_() if relu else output, moments


def _plain_backward(
    upstream: Tensor, input: Tensor, weight: Tensor, bias: Tensor, moments: Tensor, output: Tensor | None, added: bool
) -> list[Tensor]:
    """The gradients of the input, the weight, the bias, and the shortcut if one was `added`. `output` is a ReLU's."""
    groups = moments.shape[1]
    gradient, sums = torch.empty_like(input), weight.new_empty(groups, 2, len(weight))
    if output is not None:
        upstream = torch.ops.aten.threshold_backward(upstream, output, 0, grad_input=torch.empty_like(input))
    for above, part, out, both, mean, inverse in zip(
        *(t.chunk(groups) for t in (upstream, input, gradient)), sums, *moments
    ):
        own, *affine = torch.ops.aten.native_batch_norm_backward(
            above, part, weight, None, None, mean, inverse, True, 0.0, [True] * 3
        )
        copy_by_kernel(out, own)
        torch.stack(affine, out=both)
    return [gradient, sums[:, 0].sum(0), sums[:, 1].sum(0), *([upstream] if added else [])]


def kernel_trial(
    device: torch.device, channels: int, dtype: torch.dtype, groups: int, relu: bool, added: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Both passes by the kernels, and by torch in float64."""
    from moco.models import norm_kernel

    random = torch.Generator().manual_seed(0)
    maps = (torch.randn(3, 3 * groups, 9, 5, channels, generator=random) + 0.5).to(device, dtype).movedim(-1, 2)
    vectors = torch.randn(4, channels, generator=random).to(device)

    def passes(forward: Any, backward: Any, maps: Tensor, vectors: Tensor) -> list[Tensor]:
        (input, shortcut, upstream), (weight, bias, *running) = maps, map(Tensor.clone, vectors)
        rest = groups, max(1, groups - 1), 0.3, 1e-5, relu
        output, moments = forward(input, weight, bias, shortcut if added else None, *running, *rest)
        gradients = backward(upstream, input, weight, bias, moments, output if relu else None, added)
        return [output, *moments, *running, *gradients]

    exact = passes(_plain_forward, _plain_backward, maps.double(), vectors.double())
    return passes(norm_kernel.forward, norm_kernel.backward, maps, vectors), exact


def _passes(input: Tensor, groups: int, relu: bool, added: bool) -> tuple[Any, Any]:
    variant = input.shape[1], input.dtype, groups, relu, added
    if input.dtype != torch.float64 and trusted("BatchNorm", kernel_trial, input.device, *variant):
        from moco.models import norm_kernel

        return norm_kernel.forward, norm_kernel.backward
    return _plain_forward, _plain_backward


@torch.library.custom_op("moco::grouped_norm", mutates_args=("running_mean", "running_var"))
def _forward(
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
    forward, _ = _passes(input, groups, relu, shortcut is not None)
    return forward(input, weight, bias, shortcut, running_mean, running_var, groups, tracked, rate, eps, relu)


@torch.library.custom_op("moco::grouped_norm_backward", mutates_args=())
def _backward(
    upstream: Tensor, input: Tensor, weight: Tensor, bias: Tensor, moments: Tensor, output: Tensor | None, added: bool
) -> list[Tensor]:
    _, backward = _passes(input, moments.shape[1], output is not None, added)
    return backward(upstream, input, weight, bias, moments, output, added)


@_forward.register_fake
def _(input: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(input), weight.new_empty(2, rest[4], len(weight))


@_backward.register_fake
def _(upstream: Tensor, input: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> list[Tensor]:
    return [torch.empty_like(like) for like in (input, weight, bias, *[input] * rest[-1])]


class _GroupedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, *rest: Any) -> Tensor:
        output, moments = _forward(input, weight, bias, shortcut, *rest)
        ctx.save_for_backward(input, weight, bias, moments, output if rest[-1] else None)
        ctx.added = shortcut is not None
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _backward(upstream, *ctx.saved_tensors, ctx.added)
        return *gradients, *[None] * (11 - len(gradients))


def grouped_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
    """`rest` is as in `_plain_forward`. A shortcut needs the ReLU."""
    if weight is None or bias is None:
        weight = input.new_ones(input.shape[1], dtype=torch.promote_types(input.dtype, torch.float32))
        bias = torch.zeros_like(weight)
    if input.is_cuda:  # the kernels' layout, which a compiler must know of
        input = channels_last(input) if input.stride(1) != 1 else input
    elif not input.is_contiguous(memory_format=torch.channels_last):  # with other strides, torch's `out` is wrong
        input = input.contiguous()
    return _GroupedNorm.apply(input, weight, bias, *rest)
