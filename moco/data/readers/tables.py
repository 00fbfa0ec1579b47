"""CSV, TSV, JSON Lines and Parquet as people save them: which column is which, and which files count."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moco.config.schema import Columns, Data
from moco.data.evidence import family, name_files
from moco.data.notices import counted, error_at, leave_out, some
from moco.data.readers import parquet
from moco.data.readers.delimited import OPENING, Delimited, Row, read_blocks
from moco.data.readers.files import ending_in, is_hidden, is_note, list_files
from moco.data.readers.numbers import is_number
from moco.data.table import NO_SPLIT, File, SampleTable, filled
from moco.errors import MocoError

log = logging.getLogger("moco")
SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
_SEPARATORS = "\t;|,"  # commas last, since they also stand inside sentences and numbers
_JSON = (".jsonl", ".ndjson", ".json")
_NUMERIC = ("score", "rating")
_LISTED = ("second", "negative")  # their cells may be lists of passages
_WHOLE = r"^(-?\d+)[.,]00?$"  # three zeros could be thousands
_ROWS_AT_ONCE = 1 << 13
Names = dict[str, str]  # for each `columns.*` setting that is wanted, its value
Block = tuple[np.ndarray, Mapping[str, Any]]  # the line of each of some rows, and their cells by setting


@lru_cache(1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _table(path: Path, blocks: Iterable[Block], roles: Iterable[str]) -> SampleTable:
    """A column that the file lacks is empty."""
    lines, parts, empty = [], [], pa.repeat("", 0)
    for numbers, cells in blocks:
        if len(empty) < len(numbers):
            empty = pa.repeat("", len(numbers))
        lines.append(numbers.astype(np.int32))
        parts.append(pa.table({role: cells.get(role, empty[: len(numbers)]) for role in roles}))
    if not sum(map(len, lines)):
        raise MocoError(f"{path} has no rows.")
    return SampleTable.of(File(path), pa.concat_tables(parts), "line", np.concatenate(lines))


def _announce(table: SampleTable, read: Sequence[str], unread: Sequence[str], titles: int = 0) -> SampleTable:
    left = []
    if unread:
        left.append(f"{counted(len(unread), 'column')} ({some(unread)})")
    if titles:
        left.append(counted(titles, "title row"))
    rest = f" Left out {' and '.join(left)}." if left else ""
    log.info("Read %s: %s of %s.%s", table.files[0].path, counted(len(table), "row"), ", ".join(read), rest)
    return table


def _roles(cells: Sequence[str], names: Names) -> list[str]:
    """The setting that names each cell, or ""."""
    role_of = {_plain(name): role for role, name in names.items()}
    return [role_of.get(_plain(cell), "") for cell in cells]


def _find_header(readings: list[Delimited], names: Names, required: Sequence[str]) -> tuple[Delimited, Row] | None:
    for reading in readings:
        for row in reading.opening:
            roles = _roles(row.cells, names)
            if set(required) <= set(roles):
                if twice := [role for role in names if roles.count(role) > 1]:
                    raise error_at(reading.path, row.line, f"two columns are named {names[twice[0]]}.")
                return reading, row
    return None


def _find_first_row(readings: list[Delimited], order: Sequence[str]) -> tuple[Delimited, Row] | None:
    """Without a header, the first row must have all the columns, and numbers where they belong."""
    for reading in readings:
        row = next((row for row in reading.opening if sum(map(bool, row.cells)) >= min(2, len(order))), None)
        fits = row and len(row.cells) >= len(order)
        if row and fits and all(is_number(cell) for role, cell in zip(order, row.cells) if role in _NUMERIC):
            return reading, row
    return None


def _share(cells: pa.ChunkedArray, pattern: str) -> float:
    return pc.match_substring_regex(cells, pattern).to_numpy().mean()


def _require_sentences(table: SampleTable, pair: Sequence[str]) -> None:
    """A guess at the columns stands only if neither side looks like ids or classes."""
    for number, (role, other) in enumerate((pair, pair[::-1]), 1):
        cells = table.cells[role]
        if _share(cells, r"^[!-~]*$") == 1 and (_share(cells, r"\d") == 1 or _share(table.cells[other], " ") > 0.5):
            raise MocoError(
                f"{table.files[0].path} has no header, and column {number} looks like ids or classes, not sentences "
                f"({some(cells[:3].to_pylist())}). Add a header, or list the columns: columns.order=id,text,label"
            )


def _refuse_repeated_header(table: SampleTable, names: Names, required: Sequence[str]) -> None:
    repeated = np.ones(len(table), bool)
    for role in required:
        name, cells = _plain(names[role]), table.cells[role]
        repeated &= pc.binary_length(cells).to_numpy() >= len(name)
        if repeated.any():
            spelled = "^[\\s_-]*" + "[\\s_-]*".join(map(re.escape, name)) + "[\\s_-]*$"
            repeated &= pc.match_substring_regex(cells, spelled, ignore_case=True).to_numpy()
    if repeated.any():
        raise table.error(int(repeated.argmax()), "the header is repeated here. Remove it.")


def _delimited(
    path: Path, names: Names, required: Sequence[str], order: list[str] | None, guess: Sequence[str]
) -> SampleTable:
    blocks = read_blocks(path, plain_spaces="image" not in names)
    text = next(blocks, "")
    readings = [Delimited(path, text, separator) for separator in _SEPARATORS]
    given = order or list(guess)
    roles = [role or (name if name in names else "") for name, role in zip(given, _roles(given, names))]
    if header := _find_header(readings, names, required):
        reading, first = header
        given, roles = first.cells, _roles(first.cells, names)
    elif set(required) <= set(roles) and (headless := _find_first_row(readings, roles)):
        reading, first = headless
    else:
        wanted = ", ".join(f"{names[role]} (columns.{role})" for role in required)
        instead = f", nor a first row of {', '.join(given)}" if given else ""
        raise MocoError(
            f"{path} has no header row with {wanted}{instead}. It begins: {text[:1000].strip()[:80]!r}\n"
            "Set those to its header's names or, if it has none, list its columns in columns.order."
        )
    unread: dict[str, None] = {}

    def cells() -> Iterator[Block]:
        for grid in reading.grids(first.next_line if header else first.line, len(roles), blocks):
            for index, role in enumerate(roles):
                if not role and filled(grid.columns[index]).any():
                    unread[given[index] or str(index + 1)] = None
            yield grid.lines, dict(zip(roles, grid.columns))

    table = _table(path, cells(), names)
    if len(required) > 1:
        _refuse_repeated_header(table, names, required)
    if not header and not order:
        _require_sentences(table, guess[:2])
    return _announce(
        table, [name for name, role in zip(given, roles) if role], list(unread), reading.opening.index(first)
    )


def _lines(path: Path, plain_spaces: bool = True) -> Iterator[tuple[int, str]]:
    """Those that hold anything, trimmed, with their numbers."""
    lines = chain.from_iterable(block.removesuffix("\n").split("\n") for block in read_blocks(path, plain_spaces))
    return ((number, line) for number, line in enumerate(map(str.strip, lines), 1) if line)


def _objects(path: Path, names: Names, unread: dict[str, None]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's cells, with numbers as they are written. Other keys are gathered in `unread`."""
    role_of = {_plain(name): role for role, name in names.items()}
    decoder = json.JSONDecoder(object_pairs_hook=tuple, parse_float=str, parse_int=str, parse_constant=lambda _: None)

    def as_text(value: Any, key: str) -> str:
        if isinstance(value, tuple | list):
            raise error_at(path, line, f"{key} must be text or a number.")
        text = str(value).strip()
        if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
            raise error_at(path, line, f"{key} holds {half[0]!a}, half of a character. Complete or remove it.")
        return text

    for line, content in _lines(path, plain_spaces="image" not in names):
        try:
            pairs = decoder.decode(content)
        except (ValueError, RecursionError) as error:
            raise error_at(path, line, f"this is not JSON ({error}). Each line must be one object.") from error
        if not isinstance(pairs, tuple):
            raise error_at(path, line, "each line must be one JSON object.")
        cells: dict[str, Any] = {}
        for key, value in pairs:
            role = role_of.get(_plain(key))
            if role in cells:
                raise error_at(path, line, f"{key} must appear once.")
            if not role:
                unread[key] = None
            elif role in _LISTED and isinstance(value, list):
                cells[role] = [as_text(item, f"each item of {key}") for item in value if item is not None]
            elif value is not None:
                cells[role] = as_text(value, key)
        yield line, cells


def _blocks(rows: Iterable[tuple[int, dict[str, Any]]], roles: Iterable[str]) -> Iterator[Block]:
    """A row with lists of passages becomes as many rows as its longest list has. A shorter one starts over."""

    def spread() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, cells in rows:
            lists = {role: cells[role] or [""] for role in _LISTED if isinstance(cells.get(role), list)}
            if not lists:
                yield line, cells
                continue
            for items in islice(zip(*map(cycle, lists.values())), max(map(len, lists.values()))):
                yield line, cells | dict(zip(lists, items))

    single = spread()
    while batch := list(islice(single, _ROWS_AT_ONCE)):
        columns = {role: pa.array([cells.get(role, "") for _, cells in batch], pa.string()) for role in roles}
        yield np.array([line for line, _ in batch]), columns


def _parquet(path: Path, names: Names, required: Sequence[str]) -> SampleTable:
    """Rows count from 1, as the lines of other tables do."""

    def blocks() -> Iterator[Block]:
        line = 1
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=list(dict.fromkeys(found.values())), use_threads=False):
            rows = pa.Table.from_batches([batch]).replace_schema_metadata(file.schema_arrow.metadata)
            lines, line = np.arange(line, line + len(rows)), line + len(rows)
            listed = [role for role in _LISTED if role in found and parquet.holds_lists(rows[found[role]].type)]
            cells = {
                role: parquet.as_text(path, rows, role, name) for role, name in found.items() if role not in listed
            }
            if not listed:
                yield lines, cells
                continue
            cells = {role: column.to_pylist() for role, column in cells.items()}
            for role in listed:
                if pa.types.is_nested(rows[found[role]].type.value_type):
                    raise MocoError(f"{path}: {found[role]} holds {rows[found[role]].type}, not lists of text.")
                lists = rows[found[role]].to_pylist()
                cells[role] = [[str(item).strip() for item in items or () if item] for items in lists]
            yield from _blocks(zip(lines, (dict(zip(cells, row)) for row in zip(*cells.values()))), cells)

    with parquet.opened(path) as file:
        found = parquet.find_columns(path, file.schema_arrow, names, required)
        unread = [name for name in file.schema_arrow.names if name not in found.values()]
        return _announce(_table(path, blocks(), names), list(found.values()), unread)


def read_table(
    path: Path, columns: Columns, required: Sequence[str], optional: Sequence[str] = (), headless: Sequence[str] = ()
) -> SampleTable:
    """`headless` is the guess at a file with neither a header nor `columns.order`: two texts and a number."""
    names = {role: getattr(columns, role) for role in (*optional, *required)}  # the later wins a name
    if path.suffix.lower() in parquet.SUFFIXES:
        table = _parquet(path, names, required)
    elif path.suffix.lower() in _JSON:
        unread: dict[str, None] = {}
        table = _table(path, _blocks(_objects(path, names, unread), names), names)
        _announce(table, [names[role] for role in names if table.has(role)], list(unread))
    else:
        table = _delimited(path, names, required, columns.order, headless)
    if "image" in names and path.suffix.lower() not in parquet.SUFFIXES:  # only a path must stay as it is written
        others = [role for role in names if role != "image"]
        return table.with_cells(**{role: pc.replace_substring(table.cells[role], "\xa0", " ") for role in others})
    return table


def has_column(path: Path, name: str) -> bool:
    """Whether a table's header, or the first object of JSON Lines, has this name."""
    if path.suffix.lower() in parquet.SUFFIXES:
        with parquet.opened(path) as file:
            return name.casefold() in map(str.casefold, file.schema_arrow.names)
    if path.suffix.lower() in _JSON:
        keys: dict[str, None] = {}
        next(_objects(path, {}, keys), None)
        return _plain(name) in map(_plain, keys)
    text = next(read_blocks(path), "")
    return bool(_find_header([Delimited(path, text, separator) for separator in _SEPARATORS], {name: name}, [name]))


def holds_lines(path: Path, columns: Columns) -> bool:
    """Whether a file is a .txt of sentences, of which a few may hold a tab, and no table."""
    if path.suffix.lower() != ".txt":
        return False
    lines = [line for _, line in islice(_lines(path), _ROWS_AT_ONCE)]
    tabbed = sum("\t" in line for line in lines)
    has_header = any(_plain(columns.text) in map(_plain, line.split("\t")) for line in lines[:OPENING])
    return not tabbed or not (has_header or 2 * tabbed > len(lines))


def read_lines(path: Path, optional: Sequence[str], role: str = "text") -> SampleTable:
    """A text on each line. The `optional` columns are empty."""
    rows = ((number, {role: line}) for number, line in _lines(path))
    return _announce(_table(path, _blocks(rows, [role]), (*optional, role)), ["text"], [])


def with_ids(table: SampleTable, data: Data, *columns: str) -> SampleTable:
    """These columns hold ids. pandas and spreadsheets write the id 1 as 1.0 once a column has had a gap."""
    for column in columns if data.ids == "numbers" else ():
        cells = table.cells[column]
        if pc.all(pc.ascii_is_alnum(cells)).as_py():
            continue
        if count := pc.sum(pc.match_substring_regex(cells, _WHOLE)).as_py():
            log.info("%d %s ids are written like 1.0, and are read like 1 (data.ids).", count, column)
            table = table.with_cells(**{column: pc.replace_substring_regex(cells, _WHOLE, r"\1")})
    return table


def _tables_among(names: Iterable[str]) -> list[str]:
    names = [name for name in names if not is_note(name) and not os.path.basename(name).lower().startswith("labels")]
    return ending_in(names, SUFFIXES) or ending_in(names, (".parquet",)) or ending_in(names, (".json",))


def find_tables(
    root: Path, data: Data, used: Callable[[Path], bool] = lambda path: False, called: str = ""
) -> list[Path]:
    """Those at the top of a folder, or else below it: the ones named for splits, or the only one and its shards.

    `used` tells what is read in another way. A table that is `called` so is preferred to all others.
    """
    if not root.is_dir():
        return [root]
    entries = sorted(path for path in root.iterdir() if not is_hidden(path.name) and not is_note(path.name))
    names = [] if data.files else _tables_among(path.name for path in entries if path.is_file() and not used(path))
    names = names or _tables_among(
        name for name in list_files(root, data) if not (used(root / name) and "/" not in name)
    )
    preferred = [name for name in names if Path(name).stem.lower() == called]
    named = [name for name, split in zip(names, name_files(names, data)) if split != NO_SPLIT]
    found = preferred or named or names
    if not found or (not named and not data.files and len(set(map(family, found))) > 1):
        raise MocoError(
            f"{root} has {counted(len(found), 'table')} and none named train. Give their names in "
            "data.train_names and data.test_names, or set data.root to the file to read."
        )
    leave_out([name for name in names if name not in found and "/" in name], f"in {root}")
    read = {name.partition("/")[0] for name in found}
    rest = [path for path in entries if path.name not in read and not used(path)]
    leave_out([path.name for path in rest if not path.is_dir()], f"in {root}")
    leave_out([path.name for path in rest if path.is_dir()], f"in {root}", "folder")
    return [root / name for name in found]


def read_tables(
    data: Data, read: Callable[[Path], SampleTable], used: Callable[[Path], bool] = lambda path: False
) -> SampleTable:
    """All the rows of `data.root`."""
    root = Path(data.root or "")
    return SampleTable.joined([read(path) for path in find_tables(root, data, used)]).below(root)
