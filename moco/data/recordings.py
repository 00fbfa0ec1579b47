"""One recording from a text or .npy file."""

import io
import re
from pathlib import Path

import numpy as np

from moco.data.tables import Record, is_number, parse_number, read_text
from moco.errors import MocoError

SUFFIXES = (".txt", ".csv", ".tsv", ".npy")
_CLOCKS = ("", "t", "time", "timestamp", "index", "sample", "seconds")


def _is_reading(cell: str) -> bool:
    """A number, or a missing one, which must be refused and not taken for a header."""
    return is_number(cell) or cell.lower().lstrip("-#") in ("nan", "inf", "na", "n/a", "null")


def _read_columns(path: Path) -> np.ndarray:
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip(' \t,;"')]
    if not lines:
        raise MocoError(f"{path} is empty.")
    separator = next((mark for mark in ";\t|," if mark in lines[-1][1]), None)
    rows = [(number, [cell.strip(' "') for cell in line.rstrip(" \t,;").split(separator)]) for number, line in lines]
    width = len(rows[-1][1])
    # A title and a header may stand above the readings.
    first = next(
        (
            i
            for i, (_, cells) in enumerate(rows[:20])
            if _is_reading(cells[0]) or (len(cells) == width and _is_reading(cells[-1]))
        ),
        0,
    )
    header = rows[first - 1][1] if first else []
    skip = int(len(header) == width > 1 and re.sub(r"\W.*", "", header[0].lower()) in _CLOCKS)
    paired = all(re.fullmatch(r"-?\d+,\d+", line.strip(' "')) for _, line in lines[first:])
    if paired and len(header) != 2:
        raise MocoError(f"{path} could be two channels, or one with decimal commas. Add a header, or use points.")
    values = []
    for number, cells in rows[first:]:
        record = Record(path, number, {})
        if len(cells) != len(rows[first][1]):
            raise record.error(f"{len(cells)} values, where earlier rows have {len(rows[first][1])}.")
        values.append([parse_number(cell, record) for cell in cells[skip:]])
    return np.array(values, dtype=np.float32)


def read_recording(path: Path) -> np.ndarray:
    """(T, C): a row for each instant. A first column headed `time` or the like is left out."""
    if path.suffix.lower() != ".npy":
        return _read_columns(path)
    try:
        values = np.load(io.BytesIO(path.read_bytes()), allow_pickle=False).astype(np.float32)
    except (ValueError, EOFError, TypeError) as error:
        raise MocoError(f"{path} is not an array of numbers: {error}") from error
    if values.ndim not in (1, 2) or not values.size or not np.isfinite(values).all():
        raise MocoError(f"{path} must be an array (time, channels) of finite numbers.")
    return values.reshape(len(values), -1)
