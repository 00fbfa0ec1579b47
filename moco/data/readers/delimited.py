"""Delimited text to columns of cells, for tables and recordings alike. What the columns mean is up to the caller."""

import csv
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from moco.errors import MocoError

MAX_BYTES = (1 << 31) - 1
OPENING = 20  # rows in which a header is looked for
_BLOCK_BYTES = 1 << 24  # a row must fit in one block


def error_at(path: Path, line: int, problem: str) -> MocoError:
    return MocoError(f"{path}, line {line}: {problem}")


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise MocoError(f"{path} is over 2 GB, the limit for a table.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise MocoError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise MocoError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\xa0", " ")


def filled(cells: pa.ChunkedArray) -> np.ndarray:
    return pc.binary_length(cells).to_numpy() > 0


@dataclass(frozen=True)
class Row:
    line: int
    next_line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells at its end."""
        return max((column + 1 for column, cell in enumerate(self.cells) if cell), default=0)


@dataclass(frozen=True)
class Grid:
    """The rows that hold anything. Cells are trimmed, and a missing one is empty."""

    columns: list[pa.ChunkedArray]
    lines: np.ndarray  # on which each row starts
    empty_lines: np.ndarray  # of the other rows


class Delimited:
    """A text under one separator."""

    def __init__(self, path: Path, text: str, separator: str) -> None:
        self.path, self.text, self.separator = path, text, separator
        # Tab-separated corpora often leave quotes bare, and then a quote at the start of a cell opens nothing.
        self._quoted = '"' in text and not (
            separator == "\t" and re.search(r'(?m)"(?<![^\t\n]")(?!([^"\t]|"")*+"(\t|$))', text)
        )
        self.opening: list[Row] = []  # the first rows that hold anything, as far as this separator can read them
        reader, line = self._rows(match[0] for match in re.finditer(r".+\n?|\n", text)), 1
        with suppress(csv.Error):
            for cells in reader:
                row = Row(line, line := reader.line_num + 1, [cell.strip() for cell in cells])
                if any(row.cells):
                    self.opening.append(row)
                if len(self.opening) == OPENING:
                    break

    def _rows(self, lines: Iterable[str]) -> Any:
        quote = '"' if self._quoted else "\0"
        return csv.reader(lines, delimiter=self.separator, quotechar=quote, skipinitialspace=True)

    def _with_tight_quotes(self) -> str:
        """Arrow takes a quote after a space for text, and lets an open one swallow the rows below it."""

        def tighten(cell: re.Match[str]) -> str:
            if not cell[2]:
                line = self.text.count("\n", 0, cell.start()) + 1
                problem = "a quote opens a cell and does not end it. A quote inside a quoted cell must be doubled."
                raise error_at(self.path, line, problem)
            return cell[1] + '"'

        edge = re.escape(self.separator) + r"\n"
        return re.sub(rf'(?<![^{edge}]) *+("(?:[^"]++|"")*+)(" *(?![^{edge}]))?', tighten, self.text)

    def _parse(self, first_line: int, width: int) -> tuple[list[pa.ChunkedArray], dict[int, str]]:
        """The columns of the rows that have `width` cells, and the text of each other row by its index."""
        content, start = (self._with_tight_quotes() if self._quoted else self.text).encode(), 0
        for _ in range(first_line - 1):
            start = content.find(b"\n", start) + 1 or len(content)
        if start == len(content):
            return [pa.chunked_array([], pa.string())] * width, {}
        names, ragged = list(map(str, range(width))), {}

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            ragged[row.number - 1] = row.text
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.py_buffer(content).slice(start),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                quote_char=self._quoted and '"',
                newlines_in_values=self._quoted,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        return table.columns, ragged

    def _columns(self, first_line: int, width: int) -> list[pa.ChunkedArray]:
        """Every row, in `width` columns and at least one more for what lies beyond them, if anything can."""
        usual = max(width, mode([len(row.cells) for row in self.opening if row.line >= first_line] or [0]))
        columns, ragged = self._parse(first_line, usual)
        if not ragged:
            return columns
        regular = np.ones(len(columns[0]) + len(ragged), dtype=bool)
        regular[list(ragged)] = False
        order = np.argsort(np.argsort(~regular, kind="stable"))
        rows = [
            [*cells[:usual], *[""] * (usual - len(cells)), "".join(cells[usual:])]
            for cells in self._rows(ragged.values())
        ]
        columns.append(pa.chunked_array([pa.repeat("", len(columns[0]))]))
        return [pa.chunked_array([*some.chunks, pa.array(more)]).take(order) for some, more in zip(columns, zip(*rows))]

    def grid(self, first_line: int, width: int) -> Grid:
        """The rows from `first_line` on. One with more than `width` cells is refused."""
        try:
            columns = self._columns(first_line, width)
        except (pa.ArrowInvalid, csv.Error) as error:
            raise MocoError(f"{self.path} has a row that is too long to read ({error}). Shorten it.") from error
        lines = np.arange(first_line, first_line + len(columns[0]))
        used = np.zeros(len(lines), dtype=bool)
        for index in range(len(columns)):
            if self._quoted:
                lines[1:] += pc.count_substring(columns[index], "\n").to_numpy().cumsum()[:-1]
            columns[index] = pc.utf8_trim_whitespace(columns[index])
            used |= filled(columns[index])
        if len(columns) > width and (beyond := np.array([filled(cells) for cells in columns[width:]])).any():
            problem = f"more cells than the {width} columns. Quote any cell that holds {self.separator!r}."
            raise error_at(self.path, lines[beyond.any(0).argmax()], problem)
        if used.all():
            return Grid(columns[:width], lines, lines[:0])
        return Grid([cells.filter(used) for cells in columns[:width]], lines[used], lines[~used])
