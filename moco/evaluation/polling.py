"""Giving a run the chance to stop during a long evaluation."""

from collections.abc import Callable

import torch

from moco.distributed.collectives import rank, total

Poll = Callable[[], None]  # raises to stop the work


def never() -> None:
    """The poll of work that nothing stops."""


def on_rank_zero[T](work: Callable[[Poll], T], poll: Poll, device: torch.device) -> T | None:
    """All ranks call this, and rank 0 does the work. `poll` is a collective, so the others poll whenever it does."""

    def goes_on(working: bool = False) -> bool:
        return bool(total(torch.tensor([int(working)], device=device)))

    def together() -> None:
        goes_on(True)
        poll()

    if rank():
        while goes_on():
            poll()
        return None
    result = work(together)
    goes_on(False)
    return result
