"""When a run's features have collapsed: one rule for the live terminal, the summary and the report."""

from collections.abc import Iterable

from moco.runs.folder import Row

SPREAD = 0.01
ADVICE = "Try a lower train.lr or a higher method.momentum."
ALARM = "Features have collapsed"
_ROWS = 3
_FROM_STEP = 10  # an untrained encoder's features may lie close together, and early rows are dense


class Watch:
    def __init__(self) -> None:
        self._low = 0

    def alarms(self, row: Row) -> bool:
        """True for the row that makes a stretch of low spread long enough."""
        self._low = self._low + 1 if row.get("spread", 1) < SPREAD and row["step"] >= _FROM_STEP else 0
        return self._low == _ROWS


def first_collapse(rows: Iterable[Row]) -> int | None:
    """The step at which the run first warned."""
    return next((row["step"] for row in filter(Watch().alarms, rows)), None)


def describe_collapse(rows: list[Row]) -> str | None:
    step = first_collapse(rows)
    if step is None:
        return None
    last = next(row for row in reversed(rows) if "spread" in row)
    since = "still" if last["spread"] < SPREAD else "back at"
    return f"features collapsed at step {step}; their spread is {since} {last['spread']:.2g} at step {last['step']}"
