"""Cells to numbers, with a decimal point or a decimal comma, and with or without thousands separators."""

import math
import re
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moco.config.schema import Data
from moco.data.table import SampleTable
from moco.errors import MocoError

_GROUPED = {",": r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", ".": r"[1-9]\d{0,2}(\.\d{3})+(,\d*)?"}  # by thousands separator
NUMBER = rf"^[-+−]?((\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?|{'|'.join(_GROUPED.values())})$"
Refusal = Callable[[int, str], MocoError]


def is_number(cell: str) -> bool:
    return bool(re.match(NUMBER, cell))


def shows_decimal_point(cell: str) -> bool:
    """Three digits after it could be thousands."""
    return bool(re.fullmatch(r"[-+]?\d*\.(?!\d{3}$)\d+", cell))


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _matches(cells: pa.ChunkedArray, unsigned: str) -> np.ndarray:
    return pc.match_substring_regex(cells, f"^[-+−]?({unsigned})$").to_numpy()


def _separates_thousands(mark: str, cells: pa.ChunkedArray, error: Refusal, data: Data | None) -> bool:
    marked = pc.match_substring(cells, mark).to_numpy()
    # One cell such as 0,25 shows what the commas of its column are, and the first usually does.
    if not marked.any() or not _matches(cells.slice(row := int(marked.argmax()), 1), _GROUPED[mark]).all():
        return False
    if not _matches(cells, _GROUPED[mark])[marked].all():
        return False
    if _matches(cells, r".*[.,].*[.,].*").any():  # 1.643,5 or 1.643.000
        return True
    name = "point" if mark == "." else "comma"
    if data and data.decimal:
        return data.decimal != name
    # Three decimals are ordinary after a point, unless they stand beside numbers like 979.
    if mark == "." and not (data and _matches(cells, r"[1-9]\d\d?").any()):
        return False
    advice = "Set data.decimal to point or comma, whichever marks decimals." if data else "Use a decimal point."
    raise error(row, f"{cells[row]} could have a decimal {name} or a thousands separator. {advice}")


def _floats(cells: pa.ChunkedArray, error: Refusal, data: Data | None) -> np.ndarray:
    """NaN where a cell is no number."""
    first = cells[0].as_py() if len(cells) else ""
    if first.isdecimal() and pc.all(pc.ascii_is_decimal(cells)).as_py():
        with suppress(pa.ArrowInvalid):
            return pc.cast(cells, pa.int64()).to_numpy().astype(np.float64)
    elif shows_decimal_point(first):
        with suppress(pa.ArrowInvalid):
            return pc.cast(cells, pa.float64()).to_numpy()
    for mark in _GROUPED:
        if _separates_thousands(mark, cells, error, data):
            cells = pc.replace_substring(cells, mark, "")
            break
    with suppress(pa.ArrowInvalid):
        return pc.cast(cells, pa.float64()).to_numpy()
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "−", "-")
    with suppress(pa.ArrowInvalid):
        return pc.cast(cells, pa.float64()).to_numpy()
    return np.array([_number(cell) for cell in cells.to_pylist()])


def parse_numbers(cells: pa.ChunkedArray, error: Refusal, data: Data | None = None) -> np.ndarray:
    """Finite float64. `error` makes the refusal from a row and its problem. Give `data` if they may reach thousands."""
    values = _floats(cells, error, data)
    if not (finite := np.isfinite(values)).all():
        cell = cells[row := int(finite.argmin())].as_py()
        raise error(row, f"{cell[:40]!r} is not a plain number." if cell else "a number is missing.")
    return values


def numbers_in(table: SampleTable, column: str, data: Data | None = None, rows: np.ndarray | None = None) -> np.ndarray:
    """A number that every row must have, or each of `rows`."""
    return parse_numbers(
        table.column(column, rows), lambda row, problem: table.error(row if rows is None else rows[row], problem), data
    )
