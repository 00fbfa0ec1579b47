"""Cells to numbers, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moco.errors import MocoError

NUMBER = r"^[-+−]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?$"
_THOUSANDS = r"^[-+−]?[1-9]\d{0,2},\d{3}$"


def is_number(cell: str) -> bool:
    return bool(re.match(NUMBER, cell))


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _floats(cells: pa.ChunkedArray, error: Callable[[int, str], MocoError]) -> np.ndarray:
    """NaN where a cell is no number."""
    with suppress(pa.ArrowInvalid):
        return pc.cast(cells, pa.float64()).to_numpy()
    with_comma = pc.match_substring(cells, ",").to_numpy()
    # One cell such as 0,25 shows what the commas of its column are.
    if with_comma.any() and pc.all(pc.match_substring_regex(cells.filter(with_comma), _THOUSANDS)).as_py():
        row = int(with_comma.argmax())
        raise error(row, f"{cells[row]} could have a decimal comma or a thousands separator. Use a decimal point.")
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "−", "-")
    with suppress(pa.ArrowInvalid):
        return pc.cast(cells, pa.float64()).to_numpy()
    return np.array([_number(cell) for cell in cells.to_pylist()])


def parse_numbers(cells: pa.ChunkedArray, error: Callable[[int, str], MocoError]) -> np.ndarray:
    """Finite float64. `error` makes the refusal from a row and its problem."""
    values = _floats(cells, error)
    if not (finite := np.isfinite(values)).all():
        cell = cells[row := int(finite.argmin())].as_py()
        raise error(row, f"{cell[:40]!r} is not a plain number." if cell else "a number is missing.")
    return values
