"""The mean of the ranks' gradients, exchanged in buckets during the backward pass.

DistributedDataParallel does the same, but regroups its buckets after one step. That changes the order of additions,
and so the last bits of a resumed run, and it cannot be captured before its twelfth step.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moco.distributed.collectives import active, enter, world_size
from moco.system.private import foreach

_BUCKET_ELEMENTS = 1 << 23


class _Bucket:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters, self.awaited = parameters, len(parameters)
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes))
        self.views = [part.as_strided(p.shape, p.stride()) for part, p in zip(self.flat.split(sizes), parameters)]

    def send(self) -> Any:
        """A parameter that this rank did not use counts as zero, since another rank may have."""
        foreach("copy_", self.views, [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters])
        for parameter, view in zip(self.parameters, self.views):
            parameter.grad = view
        enter()
        return dist.all_reduce(self.flat.div_(world_size()), async_op=True)


class GradientMean:
    """Call `finish` after each backward pass, and set gradients to None before the next."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        groups: list[list[Tensor]] = []
        filled = _BUCKET_ELEMENTS
        for parameter in reversed(parameters) if active() else ():  # about the order in which gradients arrive
            if filled >= _BUCKET_ELEMENTS:
                groups.append([])
                filled = 0
            groups[-1].append(parameter)
            filled += parameter.numel()
        self._buckets = [_Bucket(group) for group in groups]
        self._sent: list[Any] = []
        for bucket in self._buckets:
            for parameter in bucket.parameters:
                parameter.register_post_accumulate_grad_hook(partial(self._arrived, bucket))

    def _arrived(self, bucket: _Bucket, parameter: Tensor) -> None:
        bucket.awaited -= 1
        for following in self._buckets[len(self._sent) :]:  # in one order on every rank
            if following.awaited:
                break
            self._sent.append(following.send())

    def finish(self) -> None:
        for work in [*self._sent, *(bucket.send() for bucket in self._buckets[len(self._sent) :])]:
            work.wait()
        self.reset()

    def abandon(self) -> None:
        """After a backward pass that failed in a recording, which cannot end while NCCL's stream is forked from it."""
        if self._sent and self._buckets[0].flat.is_cuda and torch.cuda.is_current_stream_capturing():
            for work in self._sent:
                work.wait()

    def reset(self) -> None:
        self._sent = []
        for bucket in self._buckets:
            bucket.awaited = len(bucket.parameters)
