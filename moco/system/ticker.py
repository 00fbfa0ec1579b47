"""A line now and then, for work that may turn out to be long."""

import logging
import time

log = logging.getLogger("moco")
_SECONDS_BETWEEN_LINES = 5


class Ticker:
    def __init__(self, work: str, total: int) -> None:
        self.work, self.total, self.done, self._last = work, total, 0, time.monotonic()

    def advance(self, count: int = 0) -> None:
        self.done += count
        if (now := time.monotonic()) - self._last > _SECONDS_BETWEEN_LINES:
            log.info("%s: %s of %s", self.work, f"{min(self.done, self.total):,}", f"{self.total:,}")
            self._last = now
