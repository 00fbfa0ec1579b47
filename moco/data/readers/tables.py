"""CSV, TSV and JSON Lines as people and spreadsheets save them: which column is which, and where the rows begin."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moco.config.schema import Columns
from moco.data.notices import counted, some
from moco.data.readers.delimited import OPENING, Delimited, Row, error_at, filled, read_text
from moco.data.readers.numbers import is_number
from moco.data.readers.parquet import opened, read_parquet
from moco.data.readers.records import Record, Table, table_of
from moco.errors import MocoError

__all__ = ["SUFFIXES", "Record", "has_column", "is_tabbed", "read_lines", "read_table"]

log = logging.getLogger("moco")
SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
_SEPARATORS = "\t;|,"  # commas last, since they also stand inside sentences and numbers
_JSON = (".jsonl", ".ndjson", ".json")
_NUMERIC = ("score", "rating")
_ROWS_AT_ONCE = 1 << 16
Names = dict[str, str]  # for each `columns.*` setting that is wanted, its value


@lru_cache(1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _announce(table: Table, read: Sequence[str], unread: Sequence[str], titles: int = 0) -> Table:
    left = [f"the column{'s' * (len(unread) > 1)} {some(unread)}"] * bool(unread)
    left += [counted(titles, "title row")] * bool(titles)
    rest = f" Left out {' and '.join(left)}." * bool(left)
    log.info("Read %s: %s of %s.%s", table.paths[0], counted(len(table), "row"), ", ".join(read), rest)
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


def _require_sentences(table: Table, pair: Sequence[str]) -> None:
    """A guess at the columns stands only if neither side looks like ids or classes."""
    for number, (role, other) in enumerate((pair, pair[::-1]), 1):
        cells = table.cells[role]
        if _share(cells, r"^[!-~]*$") == 1 and (_share(cells, r"\d") == 1 or _share(table.cells[other], " ") > 0.5):
            raise MocoError(
                f"{table.paths[0]} has no header, and column {number} looks like ids or classes, not sentences "
                f"({some(cells[:3].to_pylist())}). Add a header, or list the columns: columns.order=id,text,label"
            )


def _refuse_repeated_header(table: Table, names: Names, required: Sequence[str]) -> None:
    rows = np.arange(len(table))
    for role in required:
        spelled = "^[\\s_-]*" + "[\\s_-]*".join(map(re.escape, _plain(names[role]))) + "[\\s_-]*$"
        cells = table.cells[role] if len(rows) == len(table) else table.cells[role].take(rows)
        rows = rows[pc.match_substring_regex(cells, spelled, ignore_case=True).to_numpy()]
    if len(rows):
        raise table.error(rows[0], "the header is repeated here. Remove it.")


def _delimited(
    path: Path, names: Names, required: Sequence[str], order: list[str] | None, guess: Sequence[str]
) -> Table:
    text = read_text(path)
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
        instead = f", nor a first row of {', '.join(given)}" * bool(given)
        raise MocoError(
            f"{path} has no header row with {wanted}{instead}. It begins: {text[:1000].strip()[:80]!r}\n"
            "Set those to its header's names or, if it has none, list its columns in columns.order."
        )
    grid = reading.grid(first.next_line if header else first.line, len(roles))
    table = table_of(path, grid.lines, dict(zip(roles, grid.columns)), list(names))
    if len(required) > 1:
        _refuse_repeated_header(table, names, required)
    if not header and not order:
        _require_sentences(table, guess[:2])
    unread = [
        given[index] or str(index + 1)
        for index, role in enumerate(roles)
        if not role and filled(grid.columns[index]).any()
    ]
    return _announce(table, [name for name, role in zip(given, roles) if role], unread, reading.opening.index(first))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that hold anything, trimmed, with their numbers."""
    numbered = enumerate((match[0].strip() for match in re.finditer(r".+\n?|\n", text)), 1)
    return ((number, line) for number, line in numbered if line)


def _objects(path: Path, names: Names, unread: dict[str, None]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each line's cells, with numbers as they are written. Other keys are gathered in `unread`."""
    role_of = {_plain(name): role for role, name in names.items()}
    decoder = json.JSONDecoder(object_pairs_hook=tuple, parse_float=str, parse_int=str, parse_constant=lambda _: None)
    for line, content in _lines(read_text(path)):
        try:
            pairs = decoder.decode(content)
        except (ValueError, RecursionError) as error:
            raise error_at(path, line, f"this is not JSON ({error}). Each line must be one object.") from error
        if not isinstance(pairs, tuple):
            raise error_at(path, line, "each line must be one JSON object.")
        cells = {}
        for key, value in pairs:
            if not (role := role_of.get(_plain(key))):
                unread[key] = None
            elif value is not None:
                if role in cells or isinstance(value, tuple | list):
                    raise error_at(path, line, f"{key} must appear once, as text or a number.")
                cells[role] = str(value).strip()
                if "\\u" in content and (half := re.search("[\ud800-\udfff]", cells[role])):
                    raise error_at(path, line, f"{key} holds {half[0]!a}, half of a character. Complete or remove it.")
        yield line, cells


def _gather(path: Path, rows: Iterator[tuple[int, dict[str, str]]], roles: Sequence[str]) -> Table:
    lines, chunks = [np.empty(0, dtype=np.int64)], []
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        lines.append(np.array([line for line, _ in batch]))
        chunks.append([pa.array([cells.get(role, "") for _, cells in batch], pa.string()) for role in roles])
    return table_of(path, np.concatenate(lines), dict(zip(roles, map(pa.chunked_array, zip(*chunks)))), roles)


def read_table(
    path: Path, columns: Columns, required: Sequence[str], optional: Sequence[str] = (), headless: Sequence[str] = ()
) -> Table:
    """`headless` is the guess at a file with neither a header nor `columns.order`: two texts and a number."""
    names = {role: getattr(columns, role) for role in (*optional, *required)}  # the later wins a name
    if path.suffix.lower() == ".parquet":
        return read_parquet(path, names, required)
    if path.suffix.lower() not in _JSON:
        return _delimited(path, names, required, columns.order, headless)
    unread: dict[str, None] = {}
    table = _gather(path, _objects(path, names, unread), list(names))
    return _announce(table, [names[role] for role in names if table.has(role)], list(unread))


def has_column(path: Path, name: str) -> bool:
    """Whether a table's header, or the first object of JSON Lines, has this name."""
    if path.suffix.lower() == ".parquet":
        with opened(path) as file:
            return name.casefold() in map(str.casefold, file.schema_arrow.names)
    if path.suffix.lower() in _JSON:
        return any(cells for _, cells in islice(_objects(path, {name: name}, {}), 1))
    text = read_text(path)
    return bool(_find_header([Delimited(path, text, separator) for separator in _SEPARATORS], {name: name}, [name]))


def is_tabbed(text: str, columns: Columns) -> bool:
    """Whether a text is a table, and not sentences of which a few hold a tab."""
    if "\t" not in text:
        return False
    if any(_plain(columns.text) in map(_plain, line.split("\t")) for _, line in islice(_lines(text), OPENING)):
        return True
    return bool(np.mean(["\t" in line for _, line in _lines(text)] or [False]) > 0.5)


def read_lines(path: Path, text: str, optional: Sequence[str], role: str = "text") -> Table:
    """A text on each line. The `optional` columns are empty."""
    rows = ((number, {role: line}) for number, line in _lines(text))
    return _announce(_gather(path, rows, (*optional, role)), ["text"], [])
