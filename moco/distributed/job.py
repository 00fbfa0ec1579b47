"""The life of a job under torchrun: joining, agreeing, and failing together."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from moco.distributed.collectives import enter
from moco.distributed.watchdog import LONG_WAIT, Watchdog
from moco.errors import MocoError, Stopped

_JOINING = 600.0  # seconds for all ranks to arrive


class Job:
    """Agreement between hosts. It runs over Gloo beside NCCL, so it never waits for a GPU."""

    def __init__(self, hosts: Any = None, watchdog: Watchdog | None = None, deadline: float = LONG_WAIT) -> None:
        self._hosts, self._watchdog, self._deadline = hosts, watchdog, deadline
        self.leads = hosts is None or dist.get_rank() == 0

    def doing(self, work: str, in_step: bool = False) -> None:
        """What to blame if the job stalls now. A step has the job's deadline, and other work a long one."""
        if self._watchdog:
            self._watchdog.doing(work, self._deadline if in_step else max(self._deadline, LONG_WAIT))

    def largest(self, value: int) -> int:
        if self._hosts is None:
            return value
        shared = torch.tensor([value])
        enter()
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=self._hosts)
        return int(shared)

    def on_leader[T](self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 and give every rank its result."""
        result: list[Any] = [action() if self.leads else None]
        if self._hosts is not None:
            enter()
            dist.broadcast_object_list(result, group=self._hosts)
        return result[0]

    def leave(self) -> None:
        """Gloo's threads end with the last reference to their group, and must not outlive the interpreter."""
        dist.destroy_process_group()
        self._hosts = None


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def _attempt(store: Any, rank: int, size: int) -> int:
    """A number that this attempt's ranks share. Nodes count restarts differently, so rank 0 hands one out."""
    end = time.monotonic() + _JOINING

    def wait(attempt: int) -> None:
        if time.monotonic() > end:
            absent = [other for other in range(1, size) if not store.check([f"moco/{attempt}/rank/{other}"])]
            raise MocoError(f"Rank {(absent or [0])[0]} has not joined in {_JOINING / 60:g} minutes. See its own log.")
        time.sleep(0.02)

    if rank == 0:
        attempt = store.add("moco/attempts", 1)
        while store.add(f"moco/{attempt}/joined", 0) < size - 1:
            wait(attempt)
        store.set(f"moco/{attempt}/complete", "")
        return int(attempt)
    joined = 0
    while True:
        attempt = store.add("moco/attempts", 0)
        complete = store.check([f"moco/{attempt}/complete"])
        if complete and joined == attempt:
            return int(attempt)
        if not complete and joined != attempt:
            store.set(f"moco/{attempt}/rank/{rank}", "")
            store.add(f"moco/{attempt}/joined", 1)
            joined = attempt
        wait(attempt)


def _require_one_kind_of_device(store: Any, rank: int, size: int, device: torch.device) -> None:
    """Ranks on GPUs would speak NCCL and the others Gloo, and each would wait for the other."""
    store.set(f"device/{rank}", device.type)
    kinds = [kind.decode() for kind in store.multi_get([f"device/{other}" for other in range(size)])]
    if len(set(kinds)) > 1:
        store.set(f"told/{rank}", "")
        if rank == 0:  # which may hold the store
            store.wait([f"told/{other}" for other in range(size)])
        raise MocoError(
            f"Rank {kinds.index('cpu')} has no GPU, and rank {kinds.index('cuda')} has one. Check CUDA_VISIBLE_DEVICES "
            "and the driver on each node, or set train.device=cpu for all."
        )


@contextmanager
def join(device: torch.device, deadline: float = LONG_WAIT) -> Iterator[Job]:
    """Join torchrun's process group, or run alone without one. A step may stall for `deadline` seconds."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        yield Job()
        return
    try:
        shared, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=_JOINING)))
    except dist.DistError as error:
        raise MocoError(f"The ranks did not all meet within {_JOINING / 60:g} minutes: {error}") from error
    # torchrun keeps one store across restarts; without a prefix, ranks would dial the dead ones' addresses.
    store = dist.PrefixStore(f"moco/{_attempt(shared, rank, size)}", shared)
    _require_one_kind_of_device(store, rank, size, device)
    # Registering buffers makes ranks wait for each other while they record, and so for one whose recording has failed.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    # The watchdog comes first, since it can name the rank.
    timeout, watchdog = timedelta(seconds=max(deadline, LONG_WAIT) + 60), Watchdog(store, rank, size)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    with watchdog.watching():
        job = Job(dist.new_group(backend="gloo", timeout=timeout), watchdog, deadline)
        try:
            yield job
        except Stopped:
            job.leave()
            raise
        except Exception as error:
            if not isinstance(error, MocoError):
                if cause := watchdog.cause():
                    raise MocoError(f"stopping because {cause}") from error
                # Gloo reports a lost peer as a plain RuntimeError, so only its text tells.
                if isinstance(error, dist.DistError) or "gloo" in str(error):
                    lost = f"rank {rank} lost another rank while {watchdog.work}"
                    raise MocoError(f"{lost}. It may have been killed: {error}") from error
            watchdog.announce(f"rank {rank} failed while {watchdog.work}: {error}")
            watchdog.wait_until_heard()
            raise
        job.leave()
