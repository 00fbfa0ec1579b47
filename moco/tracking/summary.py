"""From a run's rows to its flat summary."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from statistics import fmean

from moco.tracking.folder import Row

_AVERAGED = (
    "age", "drift", "stored_spread", "gradient_cosine", "hard_negative_recall",
    "negatives", "own_sample_share", "same_class_share",
)  # fmt: skip
_FINAL = ("loss", "chance", "refresh_samples", "refresh_seconds", "staleness_seconds")


def summarise(rows: list[Row], scores: Row) -> Row:
    """`scores` are those of the last evaluation."""
    untrained = {f"{name}_untrained": rows[0][name] for name in scores if rows[0]["step"] == 0 and name in rows[0]}
    summary = {"steps": rows[-1]["step"], **scores, **untrained}
    summary |= {name: rows[-1][name] for name in _FINAL if name in rows[-1]}
    for name in (*_AVERAGED, *(name for name in rows[-1] if name.startswith("removed_by_"))):
        if values := [row[name] for row in rows if name in row]:
            summary[name] = fmean(values)
    return summary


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
