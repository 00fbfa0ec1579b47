"""The life of a job under torchrun: joining, agreeing, and failing together."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from moco.errors import MocoError, Stopped

T = TypeVar("T")
_TIMEOUT = timedelta(hours=2)  # rank 0 may be fitting a probe while the others wait
_CAUSE = "cause"


class Job:
    """Agreement between hosts. It runs over Gloo beside NCCL, so it never waits for a GPU."""

    def __init__(self, hosts: Any = None) -> None:
        self._hosts = hosts
        self.leads = hosts is None or dist.get_rank() == 0

    def largest(self, value: int) -> int:
        if self._hosts is None:
            return value
        shared = torch.tensor([value])
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=self._hosts)
        return int(shared)

    def on_leader(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 and give every rank its result."""
        result: list[Any] = [action() if self.leads else None]
        if self._hosts is not None:
            dist.broadcast_object_list(result, group=self._hosts)
        return result[0]


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def _recorded_cause(store: Any) -> str | None:
    with suppress(RuntimeError):
        if store.check([_CAUSE]):
            return str(store.get(_CAUSE).decode())
    return None


def _watch(store: Any, done: threading.Event) -> None:
    """End this rank when another has failed. A rank waiting inside NCCL could not notice by itself."""
    while not done.wait(1.0):
        cause = _recorded_cause(store)
        if cause and not done.wait(2.0):
            print(f"moco: stopping because {cause}", file=sys.stderr, flush=True)
            os._exit(1)


def _attempt(store: Any, rank: int, size: int) -> int:
    """A number that this attempt's ranks share. Nodes count restarts differently, so rank 0 hands one out."""
    if rank == 0:
        attempt = store.add("moco/attempts", 1)
        while store.add(f"moco/{attempt}/joined", 0) < size - 1:
            time.sleep(0.02)
        store.set(f"moco/{attempt}/complete", "")
        return int(attempt)
    joined = 0
    while True:
        attempt = store.add("moco/attempts", 0)
        complete = store.check([f"moco/{attempt}/complete"])
        if complete and joined == attempt:
            return int(attempt)
        if not complete and joined != attempt:
            store.add(f"moco/{attempt}/joined", 1)
            joined = attempt
        time.sleep(0.02)


@contextmanager
def join(device: torch.device) -> Iterator[Job]:
    """Join torchrun's process group, or run alone without one."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        yield Job()
        return
    shared, rank, size = next(dist.rendezvous("env://", timeout=timedelta(minutes=10)))
    # torchrun keeps one store across restarts; without a prefix, ranks would dial the dead ones' addresses.
    store = dist.PrefixStore(f"moco/{_attempt(shared, rank, size)}", shared)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    done = threading.Event()
    threading.Thread(target=_watch, args=(store, done), daemon=True).start()
    try:
        yield Job(dist.new_group(backend="gloo", timeout=_TIMEOUT))
    except Stopped:
        dist.destroy_process_group()
        raise
    except Exception as error:
        if not isinstance(error, MocoError):
            cause = _recorded_cause(store)
            if cause:
                raise MocoError(f"stopping because {cause}") from error
            # Gloo reports a lost peer as a plain RuntimeError, so only its text tells.
            if isinstance(error, dist.DistError) or "gloo" in str(error):
                raise MocoError(f"rank {rank} lost another rank, which may have been killed: {error}") from error
        with suppress(RuntimeError):
            store.compare_set(_CAUSE, "", f"rank {rank} failed: {error}")
        raise
    else:
        dist.destroy_process_group()
    finally:
        done.set()
