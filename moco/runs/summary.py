"""From a run's rows to its flat summary."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from moco.runs.collapse import first_collapse
from moco.runs.folder import Row

_AVERAGED = (
    "age", "drift", "spread", "stored_spread", "gradient_cosine", "hard_negative_recall",
    "negatives", "own_sample_share", "same_class_share", "index_recall", "mined", "mined_age",
    "mined_from_corpus",
)  # fmt: skip
WORST = {"drift": max, "gradient_cosine": min, "hard_negative_recall": min}
_FINAL = ("loss", "chance", "refresh_samples", "refresh_seconds", "staleness_seconds")


def _mean_over_steps(rows: list[Row], name: str, last_step: int) -> float:
    """A row stands for the steps since the one before, and the last also for those after it.

    So a densely measured stretch counts no more than another.
    """
    ends = [0, *(row["step"] for row in rows[:-1]), last_step]
    return fmean([row[name] for row in rows], [max(1, end - start) for start, end in pairwise(ends)])


def course(rows: list[Row]) -> Row:
    """What the rows say of the whole run: means, the worst of what a mean can hide, and any collapse."""
    found: Row = {}
    for name in (*_AVERAGED, *(name for row in rows[-1:] for name in row if name.startswith("removed_by_"))):
        measured = [row for row in rows if name in row]
        if measured:
            found[name] = _mean_over_steps(measured, name, rows[-1]["step"])
            if name in WORST:
                found[f"{name}_worst"] = WORST[name](row[name] for row in measured)
    step = first_collapse(rows)
    return found if step is None else found | {"collapsed_at_step": step}


def summarise(rows: list[Row], scores: Row) -> Row:
    """`scores` are those of the last evaluation."""
    untrained = {f"{name}_untrained": rows[0][name] for name in scores if rows[0]["step"] == 0 and name in rows[0]}
    summary = {"steps": rows[-1]["step"], **scores, **untrained}
    summary |= {name: rows[-1][name] for name in _FINAL if name in rows[-1]}
    return summary | course(rows)


def provenance() -> Row:
    found: Row = {"python": platform.python_version(), "commit": None}
    for package in ("moco", "torch", "torchvision", "timm"):
        with suppress(metadata.PackageNotFoundError):
            found[f"{package}_version"] = metadata.version(package)
    checkout = Path(__file__).parents[2]
    if (checkout / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--exclude=*"]
            found["commit"] = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return found
