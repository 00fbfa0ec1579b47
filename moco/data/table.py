"""`SampleTable`, which every reader makes, and `Splits`, which `split()` makes of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moco.data.content import among, cell_keys, key_of, text_keys
from moco.data.draws import hashed
from moco.data.notices import error_at, printable
from moco.errors import MocoError

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST, NO_SPLIT = 0, 1, 2, -1


def _no_rows() -> np.ndarray:
    return np.empty(0, np.int64)


def filled(cells: pa.ChunkedArray) -> np.ndarray:
    return pc.binary_length(cells).to_numpy() > 0


def distinct(cells: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """`np.unique` with the inverse, which itself would pad every string to the length of the longest."""
    coded = cells.combine_chunks().dictionary_encode()
    order = pc.sort_indices(coded.dictionary).to_numpy()
    return coded.dictionary.take(order).to_pylist(), np.argsort(order)[coded.indices.to_numpy()]


@dataclass(frozen=True)
class Sample:
    """One image. `load` gives the bytes of an image file, an array (C, H, W) or a Pillow image."""

    name: str
    load: Callable[[], Any]

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class File:
    """What holds some rows: a table, a shard, an array, a split of a data set, or a whole folder of loose files."""

    path: Path
    place: str = ""  # its path below `data.root`; empty for a file that was given alone
    array: str = ""  # its name inside an .npz
    split: int = NO_SPLIT  # where the data set itself says so, in place of any name
    sample: Callable[[int], Sample] | None = None  # by number
    pixels: np.ndarray | None = None  # (N, C, H, W), where all its images are one array
    unread: Mapping[str, int] = field(default_factory=dict)  # what else it holds, and how much of each

    @property
    def name(self) -> str:
        """In messages, and in a run's manifest."""
        name = self.place or self.path.name
        return f"{name}:{self.array}" if self.array else name


@dataclass(frozen=True)
class Contents:
    """A sample may hold several contents: both sides of a pair, or the windows of a recording."""

    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    owners: np.ndarray = field(default_factory=_no_rows)  # the row that holds each
    noun: str = "contents"

    @classmethod
    def one_each(cls, keys: np.ndarray) -> "Contents":
        return cls(keys, np.arange(len(keys)))

    def owned_by(self, rows: np.ndarray) -> np.ndarray:
        return np.isin(self.owners, rows, kind="table")

    def of(self, rows: np.ndarray) -> np.ndarray:
        return self.keys[self.owned_by(rows)]

    def holding(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Whether each of `rows` holds any of `keys`."""
        return np.isin(rows, self.owners[among(self.keys, keys)], kind="table")


@dataclass(frozen=True)
class SampleTable:
    """A row for each sample. Nothing here is a Python object for each row, but the names of loose files.

    `cells` has a column of text for each `columns.*` setting that was asked for, with "" in an empty cell. Images also
    have `key`, `bands`, `deep` and `bits` once they have been looked at, and may have a `name` and the `folder` that
    they lie in or were packed from.
    """

    files: Sequence[File]
    file: np.ndarray  # an index into `files`
    number: np.ndarray  # of the sample within its file
    unit: str  # what that counts, such as "line"; empty where a sample is a whole file
    cells: pa.Table
    paths: np.ndarray | None = None  # of str, from `base`: the file of each sample, if it has one of its own
    base: str = ""
    labels: np.ndarray | None = None  # indices into `classes`; -1 for none
    classes: Sequence[str] = ()
    companions: Sequence["SampleTable"] = ()  # in no split, but read too, such as a corpus
    noun: str = "sample"  # what a row is called, where the source cuts it into samples

    # `split()` fills in `declared`, and then has the source fill in the rest for the rows that are in use.
    declared: np.ndarray = field(default_factory=_no_rows)  # the split that the data gives each row
    digests: np.ndarray = field(default_factory=_no_rows)  # of all that was read for each
    contents: Contents = field(default_factory=Contents)
    extras: Contents = field(default_factory=Contents)  # what can be left out of training without its row
    skipped: np.ndarray = field(default_factory=_no_rows)  # rows that cannot be used
    lost: np.ndarray = field(default_factory=_no_rows)  # rows that could be read when a stored run began

    @classmethod
    def of(cls, file: File, cells: pa.Table, unit: str, number: np.ndarray | None = None) -> "SampleTable":
        number = np.arange(len(cells)) if number is None else number
        return cls([file], np.zeros(len(cells), np.int32), number.astype(np.int32), unit, cells)

    @classmethod
    def joined(cls, tables: Sequence["SampleTable"]) -> "SampleTable":
        """The rows of several files, as their readers gave them."""
        if len(tables) == 1:
            return tables[0]
        cells = pa.concat_tables([table.cells for table in tables], promote_options="default")
        columns = [column.fill_null("") if column.null_count else column for column in cells.columns]
        firsts = np.cumsum([0, *(len(table.files) for table in tables)], dtype=np.int32)
        return cls(
            [file for table in tables for file in table.files],
            np.concatenate([table.file + first for table, first in zip(tables, firsts)]),
            np.concatenate([table.number for table in tables]),
            tables[0].unit,
            pa.table(columns, cells.column_names),
        )

    def __len__(self) -> int:
        return len(self.file)

    def take(self, rows: np.ndarray) -> "SampleTable":
        """Without what is known of their content."""
        if (rows[1:] > rows[:-1]).all():  # Arrow's `take` would first copy every column whole
            everything = len(rows) == len(self)
            cells = self.cells if everything else self.cells.filter(np.isin(np.arange(len(self)), rows, kind="table"))
        else:
            cells = self.cells.take(rows)
        paths, labels = (None if column is None else column[rows] for column in (self.paths, self.labels))
        where = self.files, self.file[rows], self.number[rows], self.unit
        declared = self.declared[rows] if len(self.declared) else self.declared
        return SampleTable(*where, cells, paths, self.base, labels, self.classes, self.companions, self.noun, declared)

    def below(self, root: Path) -> "SampleTable":
        """With its files named from `root`, unless that is the file itself."""
        if not root.is_dir():
            return self
        files = [replace(file, place=str(file.path.relative_to(root))) for file in self.files]
        return replace(self, files=files)

    def with_cells(self, **columns: Any) -> "SampleTable":
        return replace(self, cells=pa.table(dict(zip(self.cells.column_names, self.cells.columns)) | columns))

    def name(self, row: int | np.integer) -> str:
        if not self.unit and self.paths is not None:
            return printable(self.paths[row])
        return f"{printable(self.files[self.file[row]].name)} {self.unit} {self.number[row]}"

    def error(self, row: int | np.integer, problem: str) -> MocoError:
        if self.unit == "line":
            return error_at(self.files[self.file[row]].path, self.number[row], problem)
        return MocoError(f"{self.name(row)}: {problem}")

    def has(self, column: str) -> bool:
        """Whether any row has this cell."""
        return column in self.cells.column_names and bool(filled(self.cells[column]).any())

    def column(self, column: str, rows: np.ndarray | None = None) -> pa.ChunkedArray:
        """A cell that every row must have, or each of `rows`."""
        cells = self.cells[column] if rows is None else self.cells[column].take(rows)
        present = filled(cells)
        if not present.all():
            row = int(present.argmin())
            raise self.error(row if rows is None else rows[row], f"there is no {column} (see columns.{column}).")
        return cells

    def texts(self, column: str) -> list[str]:
        return self.column(column).to_pylist()

    def records(self) -> Iterator[dict[str, str]]:
        return (cells for batch in self.cells.to_batches(4096) for cells in batch.to_pylist())

    def cell_digests(self, known: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """Of each row of a table of text. `known` has the keys of any columns that were hashed already."""
        digests = np.zeros(len(self), np.uint64)
        for name in self.cells.column_names:
            cells = self.cells[name]
            if name == "folder" or cells.type != pa.string() or not self.has(name):
                continue
            # A whole number stands for itself, so that ids and times need no hashing.
            whole = pc.ascii_is_decimal(cells).to_numpy() & ~pc.starts_with(cells, "0").to_numpy()
            whole &= pc.binary_length(cells).to_numpy() <= 18
            values = known[name].copy() if known and name in known else np.empty(len(self), np.uint64)
            values[whole] = (cells if whole.all() else cells.filter(whole)).cast(pa.uint64())
            if not (known and name in known):
                values[~whole] = cell_keys(cells.filter(~whole) if whole.any() else cells)
            digests += hashed(text_keys([name]), values) * filled(cells)
        return digests


@dataclass(frozen=True)
class Inventory:
    """A place and a digest for each sample. Neither depends on where the data is kept, or on how it is divided."""

    files: Sequence[str]
    file: np.ndarray  # an index into `files`
    number: np.ndarray
    unit: str
    digests: np.ndarray

    @classmethod
    def of(cls, table: SampleTable, digests: np.ndarray) -> "Inventory":
        if not table.unit and table.paths is not None:
            rows = np.arange(len(table), dtype=np.int32)
            return cls(table.paths.tolist(), rows, np.zeros_like(rows), "", digests)
        every = SampleTable.joined([replace(one, cells=pa.table({})) for one in (table, *table.companions)])
        digests = np.concatenate([digests, *(companion.cell_digests() for companion in table.companions)])
        return cls([file.name for file in every.files], every.file, every.number, table.unit, digests)

    def name(self, row: int) -> str:
        file = printable(self.files[self.file[row]])
        return f"{file} {self.unit} {self.number[row]}" if self.unit else file

    @cached_property
    def key(self) -> int:
        return key_of(self.digests)


@dataclass(frozen=True)
class Splits:
    """Rows of `table`. Only `train` is trained on."""

    table: SampleTable
    inventory: Inventory
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    scored: np.ndarray  # those of one held-out split that have answers
    split: str  # its name
    drawn: bool  # whether it was drawn from the data, and not named by it
    withheld: np.ndarray = field(default_factory=lambda: Contents().keys)  # keys of extras that must not be trained on
    unseen: bool = False  # whether it has classes that training lacks

    @property
    def trained_keys(self) -> np.ndarray:
        """Without held-out content: a run of an earlier format may have trained on some, and is scored as it was."""
        contents, held_out = self.table.contents, np.concatenate([self.validation, self.test])
        keys = contents.of(self.train)
        if self.table.extras is not contents:
            keys = np.concatenate([keys, self.table.extras.of(self.train)])
        return keys[~among(keys, np.concatenate([contents.of(held_out), self.withheld]))]
