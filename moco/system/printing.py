"""The package's log on the terminal, and a line of progress now and then for long work."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("moco")
_SECONDS_BETWEEN_LINES = 5


class _Printer(logging.Handler):
    """Looks up the stream for each message, so that lines appear above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") != "0":
            return
        if record.levelno >= logging.WARNING:
            print(f"Warning: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), flush=True)


@contextmanager
def printing() -> Iterator[None]:
    """In place of any other handler. A level that is set on the `moco` logger still holds."""
    before = log.handlers, log.propagate, log.level
    log.handlers, log.propagate = [_Printer()], False
    log.setLevel(log.level or logging.INFO)
    try:
        yield
    finally:
        log.handlers, log.propagate, level = before
        log.setLevel(level)


@contextmanager
def quietly(level: int = logging.ERROR) -> Iterator[None]:
    before = log.level
    log.setLevel(max(level, before))
    try:
        yield
    finally:
        log.setLevel(before)


def duration(seconds: float) -> str:
    size, unit = next(pair for pair in ((3600, "h"), (60, "min"), (1, "s")) if seconds >= 2 * pair[0] or pair[0] == 1)
    return f"{float(f'{seconds / size:.2g}'):g} {unit}"


class Ticker:
    def __init__(self, work: str, total: int) -> None:
        self.work, self.total, self.done, self._last = work, total, 0, time.monotonic()

    def advance(self, count: int = 0) -> None:
        self.done += count
        if (now := time.monotonic()) - self._last > _SECONDS_BETWEEN_LINES:
            log.info("%s: %s of %s", self.work, f"{min(self.done, self.total):,}", f"{self.total:,}")
            self._last = now
