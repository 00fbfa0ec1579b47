"""The package's log on the terminal."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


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
    log = logging.getLogger("moco")
    before = log.handlers, log.propagate, log.level
    log.handlers, log.propagate = [_Printer()], False
    log.setLevel(log.level or logging.INFO)
    try:
        yield
    finally:
        log.handlers, log.propagate, level = before
        log.setLevel(level)
