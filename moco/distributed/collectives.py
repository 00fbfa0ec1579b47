"""Tensor exchanges between ranks. Each is the identity without a process group."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moco.device import upload


def active() -> bool:
    return dist.is_available() and dist.is_initialized()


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
    padded = local.new_zeros(sizes.max(), *local.shape[1:])
    padded[: len(local)] = local
    return torch.cat([part[:size] for part, size in zip(gather(padded).chunk(world_size()), sizes)])


def total(local: Tensor) -> Tensor:
    if not active():
        return local
    summed = local.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(summed)
    return summed


def average_in_place(tensors: Sequence[Tensor]) -> None:
    if world_size() > 1 and tensors:
        mean = total(torch.cat(list(tensors))) / world_size()
        torch._foreach_copy_(list(tensors), list(mean.split([len(tensor) for tensor in tensors])))


def shuffle(local: Tensor, order: np.ndarray) -> Tensor:
    """This rank's share of `global batch[order]`. Each row travels to one rank only."""
    if not active():
        return local[upload(order, local.device)]
    each, mine = len(local), my_share(len(order))
    owner = order // each
    outgoing = np.flatnonzero(owner == rank())
    received = local.new_empty(local.shape)
    dist.all_to_all_single(
        received,
        local[upload(order[outgoing] % each, local.device)].contiguous(),
        np.bincount(owner[mine], minlength=world_size()).tolist(),
        np.bincount(outgoing // each, minlength=world_size()).tolist(),
    )
    arrival = np.argsort(owner[mine], kind="stable")
    return received[upload(np.argsort(arrival), local.device)]


class _FixedBuckets(nn.Module):
    """DDP regroups gradients after its first step, which changes the order of additions and so the last bits of a
    resumed run. It does not while looking for unused parameters, and it warns unless it finds one: hence the spare.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.spare = module, nn.Parameter(torch.empty(0))

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)


def data_parallel(module: nn.Module, device: torch.device) -> nn.Module:
    if not active():
        return module
    accepted = inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {
        "forward_sync_buffers" if "forward_sync_buffers" in accepted else "broadcast_buffers": False
    }
    if device.type == "cpu":
        module, options["find_unused_parameters"] = _FixedBuckets(module), True
    return DistributedDataParallel(module, gradient_as_bucket_view=True, **options)
