"""The rows of a user's tables, held as columns. Each row knows its file and line, so that a bad one can be named."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moco.config.schema import Data
from moco.data.census import Inventory
from moco.data.content import text_keys
from moco.data.draws import hashed
from moco.data.readers.delimited import error_at, filled
from moco.data.readers.numbers import parse_numbers
from moco.errors import MocoError

log = logging.getLogger("moco")
_AT_ONCE = 4096
_WHOLE = r"^(-?\d+)[.,]00?$"  # three zeros could be thousands


def _missing(column: str) -> str:
    return f"there is no {column} (see columns.{column})."


@dataclass(frozen=True)
class Record:
    """One row, with its cells under the names of the `columns.*` settings."""

    path: Path
    line: int
    cells: Mapping[str, str]

    def error(self, problem: str) -> MocoError:
        return error_at(self.path, self.line, problem)

    def __contains__(self, column: str) -> bool:
        return bool(self.cells.get(column))

    def __getitem__(self, column: str) -> str:
        if column not in self:
            raise self.error(_missing(column))
        return self.cells[column]


def distinct(cells: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """`np.unique` with the inverse, which itself would pad every string to the length of the longest."""
    names = pc.unique(cells).sort()
    return names.to_pylist(), pc.index_in(cells, names).to_numpy().astype(np.int64)


def _keys(cells: pa.ChunkedArray) -> np.ndarray:
    coded = pc.dictionary_encode(cells.cast(pa.large_string()).combine_chunks())
    texts = (coded.dictionary[start : start + _AT_ONCE] for start in range(0, len(coded.dictionary), _AT_ONCE))
    return text_keys(text for some in texts for text in some.to_pylist())[coded.indices.to_numpy()]


@dataclass(frozen=True)
class Table:
    cells: pa.Table  # a column of text for each `columns.*` setting that was asked for; "" where there is none
    lines: np.ndarray
    paths: Sequence[Path]
    files: np.ndarray  # for each row, an index into `paths`

    def __len__(self) -> int:
        return len(self.lines)

    def __iter__(self) -> Iterator[Record]:
        rows = (cells for batch in self.cells.to_batches(_AT_ONCE) for cells in batch.to_pylist())
        return (Record(self.paths[file], int(line), cells) for file, line, cells in zip(self.files, self.lines, rows))

    def error(self, row: int, problem: str) -> MocoError:
        return error_at(self.paths[self.files[row]], self.lines[row], problem)

    def has(self, column: str) -> bool:
        """Whether any row has this cell."""
        return bool(filled(self.cells[column]).any())

    def column(self, column: str) -> pa.ChunkedArray:
        """A cell that every row must have."""
        if not (present := filled(self.cells[column])).all():
            raise self.error(int(present.argmin()), _missing(column))
        return self.cells[column]

    def texts(self, column: str) -> list[str]:
        return self.column(column).to_pylist()

    def numbers(self, column: str, data: Data | None = None) -> np.ndarray:
        return parse_numbers(self.column(column), self.error, data)

    def keys(self, column: str) -> np.ndarray:
        """Of each cell's content."""
        return _keys(self.cells[column])

    def inventory(self, *more: np.ndarray) -> Inventory:
        """`more` are numbers for whatever else was read for each row."""
        digests = np.repeat(hashed(*more), 1 if more else len(self))
        for column in filter(self.has, self.cells.column_names):
            cells = self.cells[column]
            whole = pc.match_substring_regex(cells, r"^[1-9]\d{0,17}$").to_numpy()  # ids and times need no hashing
            values = np.empty(len(self), dtype=np.uint64)
            values[whole], values[~whole] = cells.filter(whole).cast(pa.uint64()), _keys(cells.filter(~whole))
            digests += hashed(text_keys([column]), values) * filled(cells)
        return Inventory([path.name for path in self.paths], self.files, self.lines, "line", digests)

    def take(self, rows: np.ndarray) -> "Table":
        return Table(self.cells.take(rows), self.lines[rows], self.paths, self.files[rows])

    def __add__(self, other: "Table") -> "Table":
        files = np.concatenate([self.files, other.files.astype(np.int32) + len(self.paths)])
        cells = pa.concat_tables([self.cells, other.cells.select(self.cells.column_names)])
        return Table(cells, np.concatenate([self.lines, other.lines]), [*self.paths, *other.paths], files)

    def with_ids(self, data: Data, *columns: str) -> "Table":
        """These columns hold ids. pandas and spreadsheets write the id 1 as 1.0 once a column has had a gap."""
        cells = self.cells
        for column in columns if data.ids == "numbers" else ():
            if count := pc.sum(pc.match_substring_regex(cells[column], _WHOLE)).as_py():
                log.info("%d %s ids are written like 1.0, and are read like 1 (data.ids).", count, column)
                whole = pc.replace_substring_regex(cells[column], _WHOLE, r"\1")
                cells = cells.set_column(cells.column_names.index(column), column, whole)
        return Table(cells, self.lines, self.paths, self.files)


def table_of(path: Path, lines: np.ndarray, cells: Mapping[str, pa.ChunkedArray], columns: Sequence[str]) -> Table:
    """The rows of one file. Those of `columns` that `cells` lacks are empty."""
    if not len(lines):
        raise MocoError(f"{path} has no rows.")
    whole = {column: cells[column] if column in cells else pa.repeat("", len(lines)) for column in columns}
    return Table(pa.table(whole), lines, [path], np.zeros(len(lines), dtype=np.int8))
