"""One recording from a text or .npy file."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from moco.config.schema import Data
from moco.data.notices import error_at, some
from moco.data.readers.channels import are_units, choose_header, find_columns, is_channel, is_clock
from moco.data.readers.delimited import Delimited, Grid, Row, read_blocks
from moco.data.readers.numbers import is_number, parse_numbers, shows_decimal_point
from moco.errors import MocoError

SUFFIXES = (".txt", ".csv", ".tsv", ".npy")
_DEFAULTS = Data()
_QUICK_BYTES = 1 << 28  # a larger file gains little from a header that is known
_ONE_NUMBER = r"[-+−]?(\d+|[1-9]\d{0,2}([.,]\d{3})+)(,\d+)?([eE][-+]?\d+)?"


class Recording(NamedTuple):
    values: np.ndarray  # (T, C)
    names: list[str]  # of the channels, if the file has them
    unread: list[str]  # its other columns
    skipped: int = 0  # empty rows between its readings
    layout: "_Layout | None" = None  # where its first line names its columns


class _Layout(NamedTuple):
    separator: str
    width: int
    columns: list[int]  # the channels


def _is_reading(cell: str) -> bool:
    """A number, or a missing one, which must be refused and not taken for a header."""
    return is_number(cell) or bool(re.fullmatch(r"[-#]*(nan|inf|na|n/a|null)|#[a-z/0]+[!?]", cell.lower()))


def _is_whole(row: Row) -> bool:
    return all(re.fullmatch(r"-?\d*", cell) for cell in row.cells)


def _open(path: Path) -> Delimited:
    """Under the separator of the last line, since a title may hold any."""
    text = "".join(read_blocks(path))
    body = text.rstrip(' \t,;"\n')
    last = text[body.rfind("\n") + 1 :].partition("\n")[0]
    separator = next((mark for mark in ";\t|," if mark in last), None)
    if not separator and " " in last.strip():
        text = "\n".join("\t".join(line.split()) for line in text.split("\n"))
    reading = Delimited(path, text, separator or "\t")
    if not reading.opening:
        raise MocoError(f"{path} is empty.")
    return reading


def _is_numbered_header(path: Path, rows: list[Row], data: Data) -> bool:
    """Whether the first of `rows` is the 0, 1, 2 that pandas writes over columns without names."""
    cells = rows[0].cells[: rows[0].width]
    numbers = cells if cells[0] else cells[1:]  # it leaves the index unnamed
    if numbers != list(map(str, range(len(numbers)))) or len(rows) < 2:
        return False
    if data.numbered_header is not None:
        return data.numbered_header
    fractions, long = not any(map(_is_whole, rows[1:])), len(numbers) > 2
    if not cells[0] or fractions == long:
        return not cells[0] or long
    raise error_at(
        path,
        rows[0].line,
        f"{', '.join(cells[:5])} could be readings, or column numbers. Set data.numbered_header to false or true.",
    )


def _without_titles(rows: list[Row]) -> list[Row]:
    """A row like `Rate,256` is a title if it stands above the names, and otherwise a spoilt reading."""

    def has_key(row: Row) -> bool:
        return bool(re.match(r"\W*[^\W\d]", row.cells[0])) and not _is_reading(row.cells[0])

    if has_key(rows[-1]):  # the readings begin with a word too
        return rows
    top = list(takewhile(lambda row: has_key(row) or not any(map(_is_reading, row.cells)), rows))
    titles = [row for row in top if row.width > 1 and has_key(row) and re.match(r"[-+−]?\.?\d", row.cells[1])]
    names = [row for row in top if row not in titles and not are_units(row.cells)]
    header = max(reversed(names), key=lambda row: row.width, default=rows[0])
    return [row for row in rows if row not in titles or row.line > header.line or row is header]


def _layout(reading: Delimited, data: Data) -> tuple[int, int, list[list[str]]]:
    """The first line of readings, the number of columns, and the rows above that could name them."""
    rows = _without_titles(reading.opening)

    def kinds(row: Row) -> list[bool]:
        return [_is_reading(cell) for cell in row.cells[: row.width]]

    def holds_readings(row: Row) -> bool:
        """Its first cell may be a date, or be spoilt. Only beside a time can numbers be the names of columns."""
        if not any(kinds(row)) or (row.cells[0] and is_clock(row.cells[0])):
            return False
        like_the_last = row.width == rows[-1].width and (kinds(row)[-1] or kinds(row) == kinds(rows[-1]))
        return kinds(row)[0] or not row.cells[0] or like_the_last

    first = next((index for index, row in enumerate(rows) if holds_readings(row)), 0)
    if not first or rows[first - 1].width < rows[first].width:  # no names stand above it
        first += _is_numbered_header(reading.path, rows[first:], data)
    width = rows[first].width
    if first and width < rows[first - 1].width <= max(len(rows[first].cells), rows[-1].width):  # some cells are empty
        width = rows[first - 1].width
    # A title that a spreadsheet has padded is narrower than the readings.
    headers = [[cell.lower() for cell in row.cells[:width]] for row in rows[:first] if row.width == width]
    return rows[first].line, width, headers


def _refuse_gaps(reading: Delimited, grid: Grid, gaps: np.ndarray, timed: bool) -> None:
    """An empty row may be an instant without values, unless such a one would have shown its time or separators."""
    steps = np.diff(grid.lines)
    if timed or (len(steps) > 2 and (steps == 2).all()):  # some programs end each line twice
        return
    if len(grid.columns) > 1:
        lines = reading.text.split("\n")
        gaps = gaps[[reading.separator in lines[line - 1] for line in gaps]]
    if len(gaps):
        problem = "an empty row between readings may be a missing instant. Fill it in, or set data.empty_rows=skip."
        raise error_at(reading.path, gaps[0], problem)


def _is_one_column(reading: Delimited, first_line: int, headers: list[list[str]], data: Data) -> bool:
    """Whether the commas stand inside numbers. A single name above `12,345` may be a title over two channels."""
    above = [row.cells[: row.width] for row in reading.opening if row.line < first_line]
    if reading.separator != "," or (above and len(above[-1]) > 1 and [*map(str.lower, above[-1])] in headers):
        return False
    body = reading.text.split("\n", first_line - 1)[-1]
    if re.search(rf"(?m)^(?! *({_ONE_NUMBER})? *$)", body) or not re.search(r"(?m)^ *[-+−]?\d+,\d", body):
        return False
    if data.channels and data.channels != ["1"]:
        return any(len(row) == 1 and find_columns([row[0].lower()], data.channels) for row in above)
    paired = any(len(header) > 1 for header in headers)
    if data.decimal == "point" and (paired or data.channels or re.search(r"\.|,(?!\d{3}\b)", body)):
        return False  # otherwise the commas could still separate thousands
    # A channel of whole numbers would have no 015, unless its neighbour were padded too.
    shown = re.search(r",0\d", body) and not re.search(r"(?m)^ *[-+−]?0\d", body)
    if data.decimal == "comma" or (shown and not paired):
        return True
    raise MocoError(
        f"{reading.path} could be two channels, or one with decimal commas. "
        "Set data.channels=1,2 for two, or data.decimal=comma for one."
    )


def _choose(
    path: Path, width: int, headers: list[list[str]], data: Data, trained: Sequence[str]
) -> tuple[list[str], list[int]]:
    """The header, if there is one, and the columns that are channels."""
    wanted = data.channels or (trained if width > 1 else ())
    for header in reversed(headers if wanted else []):
        if columns := find_columns(header, wanted):
            return header, columns
    if data.channels and all(name.isdecimal() and 1 <= int(name) <= width for name in wanted):
        return [], [int(name) - 1 for name in wanted]
    header = choose_header(path, headers) if width > 1 or wanted else []
    if wanted and (header or (data.channels and width != len(wanted))):
        has = f"the columns {some(header, 30)}" if header else f"{width} columns without names"
        raise MocoError(f"{path} has {has}, and not {some(wanted, 30)} (see data.channels).")
    columns = [column for column in range(width) if not header or is_channel(header[column])]
    if not columns:
        raise MocoError(f"{path} has no column besides times and labels. Name its channels in data.channels.")
    return header, columns


def _recording(values: np.ndarray, width: int, header: list[str], columns: list[int], skipped: int = 0) -> Recording:
    unread = [(header and header[column]) or str(column + 1) for column in sorted(set(range(width)) - set(columns))]
    return Recording(values, [header[column] for column in columns if header], unread, skipped)


def _read_columns(path: Path, data: Data, trained: Sequence[str]) -> Recording:
    reading = _open(path)
    first_line, width, headers = _layout(reading, data)
    if _is_one_column(reading, first_line, headers, data):
        reading = Delimited(path, reading.text, "\t")
        first_line, width, headers = _layout(reading, data)
    (grid,) = reading.grids(first_line, width)
    header, columns = _choose(path, width, headers, data, trained)
    gaps = grid.empty_lines[grid.empty_lines < grid.lines[-1]]
    if len(gaps) and data.empty_rows == "stop":
        _refuse_gaps(reading, grid, gaps, timed=any(map(is_clock, header)))

    def numbers(column: int) -> np.ndarray:
        name = (header and header[column]) or column + 1
        advice = f" If the column {name} is no signal, name those that are in data.channels." * (width > 1)
        cells = grid.columns[column]
        return parse_numbers(cells, lambda row, what: error_at(path, grid.lines[row], what + advice), data)

    for column, name in enumerate(header if not (data.channels or trained) else ()):
        cells = grid.columns[column]
        # Temperature and a finger go by these names too.
        if name in ("t", "index") and is_number(cells[0].as_py()) and (np.diff(numbers(column)) < 0).any():
            raise MocoError(
                f"{path}: the column {name} falls, so it may be no time. Name the signals in data.channels."
            )
    values = np.empty((len(grid.lines), len(columns)), dtype=np.float32)
    with np.errstate(over="ignore"):
        for channel, column in enumerate(columns):
            values[:, channel] = numbers(column)
    if not np.isfinite(values).all():
        raise error_at(
            path, grid.lines[np.isinf(values).any(1).argmax()], "a value is beyond 3e38. Scale the readings."
        )
    recording = _recording(values, width, header, columns, len(gaps))
    if (
        first_line == 2
        and width > 1
        and header
        and not {"t", "index"} & set(header)
        and not any(map(is_number, header))
    ):
        return recording._replace(layout=_Layout(reading.separator, width, columns))
    return recording


def _read_like(content: bytes, earlier: Recording) -> Recording | None:
    """The quick way for a file with an earlier one's header, if only plain numbers stand below it."""
    assert earlier.layout
    (separator, width, columns), body = earlier.layout, content.partition(b"\n")[2]
    first_row = body[:4096].partition(b"\n")[0].strip().decode("latin-1").split(separator)
    if body.translate(None, b"0123456789.eE-\r\n" + separator.encode()) or len(first_row) != width:
        return None
    if b"." in body and not all(shows_decimal_point(first_row[column]) for column in columns):
        return None
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(body),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.float64()), null_values=[]),
        )
    except pa.ArrowInvalid:
        return None
    with np.errstate(over="ignore"):
        values = np.stack([table[column].to_numpy() for column in columns], 1, dtype=np.float32)
    return earlier._replace(values=values, skipped=0) if np.isfinite(values).all() else None


def _read_array(path: Path, data: Data) -> Recording:
    try:
        with path.open("rb") as file:
            values = np.lib.format.read_array(file, allow_pickle=False)
        if values.dtype.kind == "c":
            raise TypeError("they are complex")
        values = values.astype(np.float32)
    except (ValueError, EOFError, TypeError) as error:
        raise MocoError(f"{path} is not an array of real numbers: {error}") from error
    if values.ndim in (1, 2) and values.size:
        values = values.reshape(len(values), -1)
        _, columns = _choose(path, values.shape[1], [], data, ())
        if np.isfinite(chosen := values.take(columns, 1)).all():
            return _recording(chosen, values.shape[1], [], columns)
    raise MocoError(f"{path} must be an array (time, channels) of finite numbers.")


def read_recording(path: Path, data: Data = _DEFAULTS, trained: Sequence[str] = ()) -> Recording:
    """A row for each instant. The channels are `data.channels`, or else `trained`, or else all but times and labels."""
    return _read_array(path, data) if path.suffix.lower() == ".npy" else _read_columns(path, data, trained)


def read_recordings(paths: Iterable[Path], data: Data, trained: Sequence[str] = ()) -> Iterator[Recording]:
    """`read_recording` for each. The header that they usually share is worked out once."""
    by_header: dict[bytes, Recording] = {}
    for path in paths:
        content = b"" if path.suffix.lower() == ".npy" or path.stat().st_size > _QUICK_BYTES else path.read_bytes()
        header = content[:4096].partition(b"\n")[0]
        recording = _read_like(content, by_header[header]) if header in by_header else None
        if recording is None:
            recording = read_recording(path, data, trained)
            if header and recording.layout:
                by_header[header] = recording
        yield recording


def in_order(path: str, recording: Recording, wanted: list[str]) -> np.ndarray:
    """The values with their channels in the order of `wanted`, where both have names."""
    values, names = recording.values, recording.names
    if not names or not wanted or names == wanted:
        return values
    columns = find_columns(names, wanted)
    if columns is None or len(names) != len(wanted):
        raise MocoError(
            f"{path} has the channels {', '.join(names)}, and not {', '.join(wanted)}. "
            "Name those that all recordings share in data.channels."
        )
    return values[:, columns]
