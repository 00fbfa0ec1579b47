"""What the terminal shows of a run: a bar, or now and then a line where there is no terminal."""

import logging
import time
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from moco.runs.collapse import ADVICE, ALARM, Watch
from moco.runs.folder import Row

log = logging.getLogger("moco")
_SHOWN = {
    "loss": "loss {:.3f}",
    "chance": "(chance {:.3f})",
    "pair_accuracy": " pairs {:.0f}%",
    "spread": " spread {:.2f}",
    "queue_fill": " queue {:.0%}",
    "data_wait": " data wait {:.0%}",
    "samples_per_second": " {:,.0f} samples/s",
}
_SECONDS_BETWEEN_LINES = 10
_LONG_WAIT, _WAITING_ROWS = 0.25, 5  # a share of the time, in this many rows running
_WAIT_ADVICE = (
    "Steps wait for data %.0f%% of the time. Where images are streamed, decode them once (data.cache=disk), give the "
    "run more cores (data.workers), keep them on a local disk, or save them as smaller JPEGs. Your own transforms "
    "run on one core for each process."
)


def describe_scores(scores: Row) -> str:
    return "  ".join(f"{name} {value:.2f}" for name, value in scores.items() if "skipped" not in name or value)


class Display:
    def __init__(self, first_step: int, steps: int) -> None:
        self.first_step, self.steps = first_step, steps
        self._began = self._last_line = time.monotonic()
        self._collapse, self._waiting = Watch(), 0
        console = Console()
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "elapsed", TimeRemainingColumn(), "left")
        self._bar = Progress(*columns, console=console, speed_estimate_period=300)
        self._task = self._bar.add_task("", total=steps, completed=first_step)
        self._live = Live(self._bar, console=console, refresh_per_second=2) if console.is_terminal else None
        if self._live:
            self._live.start()

    def show(self, row: Row) -> None:
        step, now = row["step"], time.monotonic()
        line = " ".join(form.format(row[name]) for name, form in _SHOWN.items() if name in row)
        if self._live:
            self._bar.update(self._task, completed=step)
            self._live.update(Group(self._bar, Text(line)))
        elif step > self.first_step and (now - self._last_line > _SECONDS_BETWEEN_LINES or step == self.steps):
            left = (now - self._began) * (self.steps - step) / (step - self.first_step)
            log.info("step %d/%d  %s  %s left", step, self.steps, line, timedelta(seconds=round(left)))
            self._last_line = now
        if "data_wait" in row and self._waiting < _WAITING_ROWS:  # said once
            self._waiting = self._waiting + 1 if row["data_wait"] > _LONG_WAIT else 0
            if self._waiting == _WAITING_ROWS:
                log.warning(_WAIT_ADVICE, 100 * row["data_wait"])
        collapsed_at = self._collapse.alarm(row)
        if collapsed_at is not None:
            log.warning("%s at step %d: their spread is now %.4f. %s", ALARM, collapsed_at, row["spread"], ADVICE)

    def close(self) -> None:
        if self._live:
            self._live.stop()
