"""Delimited text to columns of cells, for tables and recordings alike. What the columns mean is up to the caller."""

import csv
import mmap
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from moco.data.notices import error_at
from moco.data.table import filled
from moco.errors import MocoError

MAX_BYTES = (1 << 31) - 1
OPENING = 20  # rows in which a header is looked for
_BLOCK = 1 << 22  # characters that are read at a time, so that the text is never held whole
_LONGEST_ROW = 1 << 24  # bytes
_TABBED_AND_QUOTED = re.compile(  # each quote opens a cell that ends as it should, or else stands inside a cell
    rb'(?:[^"]*+(?:(?:(?<![^\t\n\r])|(?<=\A\xef\xbb\xbf))"(?:[^"\t]++|"")*+"(?![^\t\n\r])'
    rb'|(?<=[^\t\n\r])(?<!\A\xef\xbb\xbf)"))*+[^"]*+'
)


def read_blocks(path: Path, plain_spaces: bool = True) -> Iterator[str]:
    """Each ends with a line. With `plain_spaces`, the no-break spaces of web pages become ordinary ones."""
    if path.stat().st_size > MAX_BYTES:
        raise MocoError(f"{path} is over 2 GB, the limit for a table. Cut it into shards.")
    not_text = MocoError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            while block := file.read(_BLOCK) + file.readline():
                if "\0" in block:
                    raise not_text
                yield block.replace("\xa0", " ") if plain_spaces else block
    except UnicodeDecodeError as error:
        raise not_text from error


def _leaves_quotes_bare(path: Path) -> bool:
    """Tab-separated corpora often do, and then a quote at the start of a cell opens nothing."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return _TABBED_AND_QUOTED.fullmatch(content) is None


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
    """A text under one separator. `text` is its first block, or all of it."""

    def __init__(self, path: Path, text: str, separator: str) -> None:
        self.path, self.text, self.separator = path, text, separator
        self._quoted = not (separator == "\t" and "\t" in text and _leaves_quotes_bare(path))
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

    def _whole_rows(self, text: str, line: int, last: bool) -> tuple[str, str]:
        """The rows that end in `text`, which starts at `line`, and the start of one that goes on in the next block.

        Arrow takes a quote after a space for text, and lets an open one swallow the rows below it.
        """
        edge, cell = re.escape(self.separator) + r"\n", r'"(?:[^"]++|"")*+'
        if re.fullmatch(rf'(?:[^"]*+(?<![^{edge}]){cell}"(?![^{edge}]))*+[^"]*+', text):
            return text, ""
        row_start = done = 0
        for match in re.finditer(rf'(?<![^{edge}]) *+({cell})(" *(?![^{edge}]))?', text):
            row_start, done = max(row_start, text.rfind("\n", done, match.start()) + 1), match.end()
            if not match[2] and (last or done < len(text) or done - row_start > _LONGEST_ROW):
                problem = "a quote opens a cell and does not end it. A quote inside a quoted cell must be doubled."
                raise error_at(self.path, line + text.count("\n", 0, match.start()), problem)
            if not match[2]:
                return self._whole_rows(text[:row_start], line, last)[0], text[row_start:]
        return re.sub(rf'(?<![^{edge}]) *+({cell}") *', r"\1", text), ""

    def _parse(self, text: str, width: int) -> list[pa.ChunkedArray]:
        """Every row, in `width` columns and one more for what lies beyond them, if anything can."""
        names, ragged = list(map(str, range(width))), {}

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            ragged[row.number - 1] = row.text
            return "skip"

        columns = pyarrow.csv.read_csv(
            pa.py_buffer(text.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_LONGEST_ROW),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                quote_char=self._quoted and '"',
                newlines_in_values=self._quoted,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        ).columns
        if not ragged:
            return columns
        regular = np.ones(len(columns[0]) + len(ragged), dtype=bool)
        regular[list(ragged)] = False
        order = np.argsort(np.argsort(~regular, kind="stable"))
        rows = [
            [*cells[:width], *[""] * (width - len(cells)), "".join(cells[width:])]
            for cells in self._rows(ragged.values())
        ]
        columns.append(pa.chunked_array([pa.repeat("", len(columns[0]))]))
        return [pa.chunked_array([*some.chunks, pa.array(more)]).take(order) for some, more in zip(columns, zip(*rows))]

    def _grid(self, text: str, line: int, width: int, usual: int) -> Grid:
        try:
            columns = self._parse(text, usual)
        except (pa.ArrowInvalid, csv.Error) as error:
            raise MocoError(f"{self.path} has a row that is too long to read ({error}). Shorten it.") from error
        lines = np.arange(line, line + len(columns[0]))
        if '"' in text and len(lines) < text.count("\n") + (not text.endswith("\n")):
            lines[1:] += np.sum([pc.count_substring(cells, "\n").to_numpy() for cells in columns], 0).cumsum()[:-1]
        columns = [pc.utf8_trim_whitespace(cells) for cells in columns]
        present = np.array([filled(cells) for cells in columns])
        if present[width:].any():
            problem = f"more cells than the {width} columns. Quote any cell that holds {self.separator!r}."
            raise error_at(self.path, lines[present[width:].any(0).argmax()], problem)
        used = present.any(0)
        if used.all():
            return Grid(columns[:width], lines, lines[:0])
        return Grid([cells.filter(used) for cells in columns[:width]], lines[used], lines[~used])

    def grids(self, first_line: int, width: int, more: Iterable[str] = ()) -> Iterator[Grid]:
        """The rows from `first_line` on, a block at a time. One with more than `width` cells is refused."""
        usual = max(width, mode([len(row.cells) for row in self.opening if row.line >= first_line] or [0]))
        line, rest = first_line, ""
        body = self.text.split("\n", first_line - 1)[first_line - 1 :]
        for block, following in pairwise(chain(body or [""], more, [None])):
            text, rest = rest + str(block), ""
            if self._quoted and '"' in text:
                text, rest = self._whole_rows(text, line, last=following is None)
            if text:
                yield self._grid(text, line, width, usual)
            if following is not None:
                line += text.count("\n")
