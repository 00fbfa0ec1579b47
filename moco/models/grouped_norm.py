"""BatchNorm of equal, consecutive groups as one operator: Triton kernels, or else torch's own for each group."""

from typing import Any

import torch
from torch import Tensor

from moco.system.kernels import trusted


@torch.no_grad()
def track(running_mean: Tensor, running_var: Tensor, means: Tensor, variances: Tensor, count: int, rate: float) -> None:
    """Move running statistics towards the mean of some groups' (G, C), each taken over `count` values."""
    running_mean.lerp_(means.mean(0), rate)
    running_var.lerp_(variances.mean(0) * (count / (count - 1)), rate)


def _plain_forward(input: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    """The output, and (2, G, C) of each group's mean and inverse deviation."""
    output, moments = torch.empty_like(input), weight.new_empty(2, groups, len(weight))
    for part, *out in zip(input.chunk(groups), output.chunk(groups), *moments):
        torch.native_batch_norm(part, weight, bias, None, None, True, 0.0, eps, out=tuple(out))
    return output, moments


def _plain_backward(upstream: Tensor, input: Tensor, weight: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
    """The input's gradient, and (2, G, C) of each group's for the weight and the bias."""
    groups = moments.shape[1]
    gradient, sums = torch.empty_like(input), weight.new_empty(groups, 2, len(weight))
    for above, part, out, both, mean, inverse in zip(
        *(t.chunk(groups) for t in (upstream, input, gradient)), sums, *moments
    ):
        own, *affine = torch.ops.aten.native_batch_norm_backward(
            above, part, weight, None, None, mean, inverse, True, 0.0, [True] * 3
        )
        out.copy_(own)
        torch.stack(affine, out=both)
    return gradient, sums.transpose(0, 1)


def kernel_trial(device: torch.device, channels: int, dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
    """Both passes by the kernels, and by torch in float64."""
    from moco.models import norm_kernel

    random = torch.Generator().manual_seed(0)
    input, upstream = (torch.randn(2, 6, channels, 45, generator=random) + 1).to(device, dtype)
    weight, bias = torch.randn(2, channels, generator=random).to(device)
    output, moments = norm_kernel.forward(input, weight, bias, 2, 1e-5)
    exact, exact_moments = _plain_forward(input.double(), weight.double(), bias.double(), 2, 1e-5)
    return (
        [output, *moments, *norm_kernel.backward(upstream, input, weight, moments)],
        [exact, *exact_moments, *_plain_backward(upstream.double(), input.double(), weight.double(), exact_moments)],
    )


def _passes(input: Tensor) -> tuple[Any, Any]:
    if input.dtype != torch.float64 and trusted("BatchNorm", kernel_trial, input.device, input.shape[1], input.dtype):
        from moco.models import norm_kernel

        return norm_kernel.forward, norm_kernel.backward
    return _plain_forward, _plain_backward


@torch.library.custom_op("moco::grouped_norm", mutates_args=("running_mean", "running_var"))
def _forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    groups: int,
    tracked: int,
    rate: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    output, moments = _passes(input)[0](input, weight, bias, groups, eps)
    if running_mean is not None and running_var is not None:
        means, inverses = moments[:, :tracked]
        variances = inverses.pow(-2).sub_(eps).clamp_min_(0)
        track(running_mean, running_var, means, variances, input.numel() // (groups * len(weight)), rate)
    return output, moments


@torch.library.custom_op("moco::grouped_norm_backward", mutates_args=())
def _backward(upstream: Tensor, input: Tensor, weight: Tensor, moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    gradient, affine = _passes(input)[1](upstream, input, weight, moments)
    return gradient, affine[0].sum(0), affine[1].sum(0)


class _GroupedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        output, moments = _forward(input, weight, *rest)
        ctx.save_for_backward(input, weight, moments)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(upstream, *ctx.saved_tensors), *[None] * 6


def grouped_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
    """`rest` is as in the operator: the first `tracked` of the `groups` move the running statistics at `rate`."""
    if weight is None or bias is None:
        weight = input.new_ones(input.shape[1], dtype=torch.promote_types(input.dtype, torch.float32))
        bias = torch.zeros_like(weight)
    return _GroupedNorm.apply(input, weight, bias, *rest)
