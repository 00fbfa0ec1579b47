"""Ends this rank when another has failed or stalled. A rank that waits inside NCCL could not notice by itself."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from moco.distributed import collectives

LONG_WAIT = 2 * 3600.0  # seconds, outside the steps: data may be decoded, or rank 0 may be fitting a probe
_CAUSE = "cause"
_BEAT = 1.0  # seconds
_GRACE = 2.0  # for a rank to end by itself, with its own message
_STORE_WAIT = 5.0  # the store lives in a process that may be the stalled one


def _ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"


class Watchdog:
    """Progress is entering a collective. So of ranks that wait for each other, the one with the fewest is at fault."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self._doing = "starting", LONG_WAIT
        self._done = threading.Event()
        self._cause: str | None = None  # kept, since the store may end before this rank does

    def doing(self, work: str, seconds: float = LONG_WAIT) -> None:
        """`work` may go without progress for this long."""
        self._doing = work, seconds

    @property
    def work(self) -> str:
        return self._doing[0]

    def cause(self) -> str | None:
        """Why the job is ending, if any rank has said so."""
        with suppress(RuntimeError):
            if self._cause is None and self.store.check([_CAUSE]):
                self._cause = self.store.get(_CAUSE).decode()
                self.store.set(f"heard/{self.rank}", "")
        return self._cause

    def announce(self, cause: str) -> None:
        """The first stands."""
        with suppress(RuntimeError):
            self.store.compare_set(_CAUSE, "", cause)

    def wait_until_heard(self) -> None:
        """Rank 0 may hold the store. Were it to end at once, the others would not learn why."""
        self.cause()
        others, end = [f"heard/{rank}" for rank in range(1, self.size)], time.monotonic() + 1.5 * _BEAT
        with suppress(RuntimeError):
            while self.rank == 0 and others and not self.store.check(others) and time.monotonic() < end:
                time.sleep(0.02)

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Two threads, since a call to the store may never return.
        threads = [threading.Thread(target=watch, daemon=True) for watch in (self._listen, self._wait_for_progress)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._done.set()
            for thread in threads:  # one that is inside the store when Python exits would abort the process
                thread.join(_GRACE)

    def _end(self, cause: str) -> None:
        if not self._done.wait(_GRACE):
            print(f"moco: stopping because {cause}", file=sys.stderr, flush=True)
            os._exit(1)

    def _listen(self) -> None:
        while not self._done.wait(_BEAT):
            with suppress(RuntimeError):
                self.store.set(f"progress/{self.rank}", str(collectives.entered))
            if cause := self.cause():
                self._end(cause)

    def _wait_for_progress(self) -> None:
        seen, since = None, time.monotonic()
        while not self._done.wait(_BEAT):
            (work, seconds), now = self._doing, time.monotonic()
            if seen != (collectives.entered, work):
                seen, since = (collectives.entered, work), now
            elif now - since > seconds:
                self._end(self._diagnose(work, seconds))

    def _diagnose(self, work: str, seconds: float) -> str:
        stalled = f"made no progress for {seconds / 60:g} minutes while {work}"
        advice = "The same command resumes from the last checkpoint. For slower steps, raise train.deadline_minutes."
        causes = [f"the process that holds the job's store, by default rank 0, {stalled}. {advice}"]

        def ask() -> None:
            with suppress(RuntimeError):
                counts = [self._entered_by(rank) for rank in range(self.size)]
                behind = [rank for rank, count in enumerate(counts) if count == min(counts)]
                if len(behind) == self.size:
                    self.announce(f"all {self.size} ranks {stalled}, so a GPU or the network has stalled. {advice}")
                else:
                    self.announce(f"{_ranks(behind)} {stalled}. {advice}")
                causes.append(self.cause() or causes[0])

        asking = threading.Thread(target=ask, daemon=True)
        asking.start()
        asking.join(_STORE_WAIT)
        return causes[-1]

    def _entered_by(self, rank: int) -> int:
        key = f"progress/{rank}"
        return int(self.store.get(key)) if self.store.check([key]) else 0
