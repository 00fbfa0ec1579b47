"""Tensor exchanges between ranks. Each is the identity without a process group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from moco.system.device import upload
from moco.system.private import foreach

_suspended = False
entered = 0  # collectives that this rank has begun, by which the watchdog sees progress


def enter() -> None:
    global entered
    entered += 1


def active() -> bool:
    return not _suspended and dist.is_available() and dist.is_initialized()


@contextmanager
def as_one_process() -> Iterator[None]:
    """Within it, this rank works as if there were no others."""
    global _suspended
    _suspended = True
    try:
        yield
    finally:
        _suspended = False


def rank() -> int:
    return dist.get_rank() if active() else 0


def world_size() -> int:
    return dist.get_world_size() if active() else 1


def my_share(count: int) -> slice:
    """This rank's part of `count` things. Parts differ by at most one, and nothing is repeated."""
    return slice(count * rank() // world_size(), count * (rank() + 1) // world_size())


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        parts = local.new_empty(world_size(), *local.shape)
        enter()
        dist.all_gather(list(parts), local.contiguous())
        return parts.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return total(gradient)[my_share(len(gradient))]


def gather(local: Tensor) -> Tensor:
    """All ranks' rows in rank order. The gradient of every rank's loss flows back to the owner of a row."""
    return _Gather.apply(local) if active() else local


def gather_shares(local: Tensor, count: int) -> Tensor:
    """Join the ranks' `my_share(count)` rows, which may be uneven."""
    if not active():
        return local
    sizes = np.diff(count * np.arange(world_size() + 1) // world_size())
    padded = local.new_zeros(int(sizes.max()), *local.shape[1:])
    padded[: len(local)] = local
    return torch.cat([part[:size] for part, size in zip(gather(padded).chunk(world_size()), sizes)])


def total(local: Tensor) -> Tensor:
    if not active():
        return local
    summed = local.detach().clone(memory_format=torch.contiguous_format)
    enter()
    dist.all_reduce(summed)
    return summed


def average_in_place(tensors: Sequence[Tensor]) -> None:
    if world_size() > 1 and tensors:
        mean = total(torch.cat(list(tensors))) / world_size()
        foreach("copy_", tensors, list(mean.split([len(tensor) for tensor in tensors])))


@torch.no_grad()
def broadcast(tensors: Sequence[Tensor]) -> None:
    """Overwrite them with rank 0's."""
    for tensor in tensors if active() else ():
        shared = tensor.contiguous()
        enter()
        dist.broadcast(shared, 0)
        tensor.copy_(shared)


@torch.no_grad()
def same_on_all_ranks(tensors: Sequence[Tensor]) -> bool:
    """By a checksum of their bits."""
    if world_size() == 1:
        return True
    sums = [tensor.float().view(torch.int32).sum() for tensor in tensors]
    each = gather(torch.stack(sums)[None])
    return bool((each == each[0]).all())


def exchange(local: Tensor, order: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """Rows, and the index into them that gives this rank's share of `global batch[order]`.

    Each row travels to one rank only.
    """
    if not active():
        return local, order
    each, mine = len(local), my_share(len(order))
    owner = order // each
    outgoing = np.flatnonzero(owner == rank())
    received = local.new_empty(local.shape)
    enter()
    dist.all_to_all_single(
        received,
        local[upload(order[outgoing] % each, local.device)].contiguous(),
        np.bincount(owner[mine], minlength=world_size()).tolist(),
        np.bincount(outgoing // each, minlength=world_size()).tolist(),
    )
    return received, np.argsort(np.argsort(owner[mine], kind="stable"))
