"""One recording from a text or .npy file."""

import io
import re
from pathlib import Path

import numpy as np

from moco.data.tables import Record, is_number, parse_number, read_text
from moco.errors import MocoError

SUFFIXES = (".txt", ".csv", ".tsv", ".npy")
_CLOCKS = ("", "t", "time", "timestamp", "index", "sample", "seconds")


Recording = tuple[np.ndarray, list[str]]  # (T, C), and the names of the channels if the file has them


def _is_reading(cell: str) -> bool:
    """A number, or a missing one, which must be refused and not taken for a header."""
    return is_number(cell) or cell.lower().lstrip("-#") in ("nan", "inf", "na", "n/a", "null")


def _read_columns(path: Path) -> Recording:
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip(' \t,;"')]
    if not lines:
        raise MocoError(f"{path} is empty.")
    separator = next((mark for mark in ";\t|," if mark in lines[-1][1]), None)
    rows = [(number, [cell.strip(' "') for cell in line.rstrip(" \t,;").split(separator)]) for number, line in lines]
    width = len(rows[-1][1])
    readings = [_is_reading(cells[0]) or (len(cells) == width and _is_reading(cells[-1])) for _, cells in rows[:20]]
    first = readings.index(True) if any(readings) else 0  # a title and a header may stand above
    header = rows[first - 1][1] if first else []
    names = [name.lower() for name in header] if len(header) == width > 1 else []
    clocks = [column for column, name in enumerate(names) if re.sub(r"[\W_].*", "", name.strip("# ")) in _CLOCKS]
    paired = all(re.fullmatch(r"-?\d+,\d+", line.strip(' "')) for _, line in lines[first:])
    if paired and len(header) != 2:
        raise MocoError(f"{path} could be two channels, or one with decimal commas. Add a header, or use points.")
    values = []
    for number, cells in rows[first:]:
        record = Record(path, number, {})
        if len(cells) != len(rows[first][1]):
            raise record.error(f"{len(cells)} values, where earlier rows have {len(rows[first][1])}.")
        values.append([parse_number(cell, record) for column, cell in enumerate(cells) if column not in clocks])
    if len(clocks) == width:
        raise MocoError(f"{path} has no column besides times and indices.")
    return np.array(values, dtype=np.float32), [name for column, name in enumerate(names) if column not in clocks]


def read_recording(path: Path) -> Recording:
    """A row for each instant. A column headed `time` or the like is left out."""
    if path.suffix.lower() != ".npy":
        return _read_columns(path)
    try:
        values = np.load(io.BytesIO(path.read_bytes()), allow_pickle=False).astype(np.float32)
    except (ValueError, EOFError, TypeError) as error:
        raise MocoError(f"{path} is not an array of numbers: {error}") from error
    if values.ndim not in (1, 2) or not values.size or not np.isfinite(values).all():
        raise MocoError(f"{path} must be an array (time, channels) of finite numbers.")
    return values.reshape(len(values), -1), []


def in_order(path: str, recording: Recording, wanted: list[str]) -> np.ndarray:
    """The values with their channels in the order of `wanted`, where both have names."""
    values, names = recording
    if not names or not wanted or names == wanted:
        return values
    if sorted(names) != sorted(wanted):
        raise MocoError(f"{path} has the channels {', '.join(names)}, and not {', '.join(wanted)}.")
    return values[:, [names.index(name) for name in wanted]]
