"""When a run's features have collapsed: one rule for the live terminal, the summary and the report."""

from collections.abc import Iterable

from moco.runs.folder import Row

SPREAD = 0.01
ADVICE = "Try a lower train.lr (with Muon, train.muon_lr) or a higher method.momentum."
ALARM = "Features have collapsed"
_ROWS = 3
_FROM_STEP = 10  # an untrained encoder's features may lie close together, and early rows are dense


class Watch:
    """Raises one alarm for each long enough stretch of low spread."""

    def __init__(self) -> None:
        self._start: int | None = None  # of the present stretch
        self._counted = 0

    def alarm(self, row: Row) -> int | None:
        """For the row that raises an alarm, the step at which the stretch began."""
        if not row.get("spread", 1) < SPREAD:
            self._start, self._counted = None, 0
            return None
        if self._start is None:
            self._start = row["step"]
        if row["step"] >= _FROM_STEP:
            self._counted += 1
        return self._start if self._counted == _ROWS else None


def first_collapse(rows: Iterable[Row]) -> int | None:
    """The step at which it began."""
    return next((step for step in map(Watch().alarm, rows) if step is not None), None)


def describe_collapse(rows: list[Row]) -> str | None:
    step = first_collapse(rows)
    if step is None:
        return None
    last = next(row for row in reversed(rows) if "spread" in row)
    still = "still " if last["spread"] < SPREAD else ""
    return f"features collapsed at step {step}; their spread is {still}{last['spread']:.2g} at step {last['step']}"
