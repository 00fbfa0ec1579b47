"""A pass over more rows than memory holds, with the gradient of the whole pass: the idea of GradCache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Encode = Callable[[slice], Tensor]  # the features of some rows


class _Recomputed(torch.autograd.Function):
    """Each input gets its gradient once, summed over the parts, so that gradient hooks see an ordinary pass."""

    @staticmethod
    def forward(ctx: Any, encode: Encode, recompute: Encode, parts: list[slice], *inputs: Tensor) -> Tensor:
        ctx.recompute, ctx.parts, ctx.inputs = recompute, parts, inputs
        return torch.cat([encode(rows) for rows in parts])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        sums: list[Tensor | None] = [None] * len(ctx.inputs)
        for rows in ctx.parts:
            _add(sums, _gradients(ctx.recompute, rows, ctx.inputs, upstream[rows]))
        return None, None, None, *sums


def _gradients(recompute: Encode, rows: slice, inputs: Sequence[Tensor], upstream: Tensor) -> Sequence[Tensor | None]:
    with torch.enable_grad():
        return torch.autograd.grad(recompute(rows), inputs, upstream, allow_unused=True)


def _add(sums: list[Tensor | None], gradients: Sequence[Tensor | None]) -> None:
    for index, (total, gradient) in enumerate(zip(sums, gradients)):
        if gradient is not None:  # the first is copied, since it may share its memory with another
            sums[index] = gradient.clone() if total is None else total.add_(gradient)


def grad_cache(encode: Encode, recompute: Encode, count: int, each: int, inputs: Sequence[Tensor]) -> Tensor:
    """`encode` of `count` rows, `each` at a time, keeping no activations.

    The backward pass calls `recompute` for one part after another. It must give the same features, and change
    nothing. `inputs` are all that they depend on.
    """
    parts = [slice(start, start + each) for start in range(0, count, each)]
    return _Recomputed.apply(encode, recompute, parts, *(tensor for tensor in inputs if tensor.requires_grad))
