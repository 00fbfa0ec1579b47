"""What this process is told from outside: how many others there are, and when to stop."""

import os
import signal
import threading
from typing import Any


def process_count() -> int:
    """As a launcher such as torchrun gives it, so it is known before torch is loaded."""
    return int(os.environ.get("WORLD_SIZE", 1))


class StopRequest:
    """Takes Ctrl-C and SIGTERM as a request to stop at the next safe point.

    While entered, `signal` is the number of the signal received, or 0. A second Ctrl-C interrupts at once.
    """

    def __init__(self) -> None:
        self.signal = 0

    def _handle(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number

    def __enter__(self) -> "StopRequest":
        heard = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self._previous = {number: signal.signal(number, self._handle) for number in heard}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
