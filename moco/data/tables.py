"""CSV, TSV and JSON Lines as people and spreadsheets save them. No row is dropped, and a bad one is named."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from moco.config.schema import Columns
from moco.errors import MocoError

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
MAX_BYTES = 1 << 31
_HEADER_WITHIN = 20  # rows; those above the header are a title
Line = tuple[int, list[str]]


@dataclass(frozen=True)
class Record:
    """One row, with its cells under the names of the `columns.*` settings."""

    path: Path
    line: int
    cells: Mapping[str, str]

    def error(self, problem: str) -> MocoError:
        return MocoError(f"{self.path}, line {self.line}: {problem}")

    def __contains__(self, column: str) -> bool:
        return bool(self.cells.get(column))

    def __getitem__(self, column: str) -> str:
        if column not in self:
            raise self.error(f"there is no {column} (see columns.{column}).")
        return self.cells[column]

    def number(self, column: str) -> float:
        return parse_number(self[column], self)


def parse_number(text: str, record: Record) -> float:
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise record.error(f"{text} could have a decimal comma or a thousands separator. Use a decimal point.")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise record.error(f"{text[:40]!r} is not a plain number.")
    return value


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


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _split(path: Path, text: str, separator: str) -> Iterator[Line]:
    """Rows that hold anything, each with the line on which it starts."""
    # Tab-separated corpora often leave quotes bare, and then a quote at the start of a cell opens nothing.
    bare = separator == "\t" and re.search(r'(?m)(^|\t)"(?!([^"\t]|"")*+"(\t|$))', text)
    quoting: Any = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start, [cell.strip() for cell in cells]
            start = reader.line_num + 1
    except csv.Error as error:
        raise MocoError(f"{path}, line {start}: {error}. A quote inside a quoted cell must be doubled.") from error


def _openings(path: Path, text: str) -> Iterator[tuple[str, list[Line]]]:
    """The first rows under each separator, as far as they can be read with it."""
    for separator in "\t;|,":  # commas last, since they also stand inside sentences and numbers
        lines: list[Line] = []
        with suppress(MocoError):
            lines.extend(islice(_split(path, text, separator), _HEADER_WITHIN))
        yield separator, lines


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", cell))


def _layout(
    path: Path, text: str, names: dict[str, str], required: Sequence[str], headless: Sequence[str]
) -> tuple[str, int, list[str]]:
    """The separator, the last line before the data, and the role of each column."""
    role_of = {_plain(name): role for role, name in names.items()}
    for separator, lines in _openings(path, text):
        for line, cells in lines:
            roles = [role_of.get(_plain(cell), "") for cell in cells]
            if set(required) <= set(roles):
                if twice := [role for role in names if roles.count(role) > 1]:
                    raise MocoError(f"{path}, line {line}: two columns are named {names[twice[0]]}.")
                return separator, line, roles
    # Without a header, only a number in the last column shows that the first row is data.
    for separator, lines in _openings(path, text) if headless else ():
        for line, cells in [(line, cells) for line, cells in lines if sum(map(bool, cells)) > 1][:1]:
            if len(cells) >= len(headless) and is_number(cells[len(headless) - 1]):
                return separator, line - 1, list(headless)
    wanted = ", ".join(f"{names[role]} (columns.{role})" for role in required)
    instead = f", nor a first row of {', '.join(headless)} that ends in a number" if headless else ""
    raise MocoError(f"{path} has no header row with {wanted}{instead}. It begins: {text.strip()[:80]!r}")


def _delimited(
    path: Path, text: str, names: dict[str, str], required: Sequence[str], headless: Sequence[str]
) -> Iterator[Record]:
    separator, header, roles = _layout(path, text, names, required, headless)
    for line, cells in _split(path, text, separator):
        record = Record(path, line, {role: cell for role, cell in zip(roles, cells) if role})
        if line > header:
            if any(cells[len(roles) :]):
                raise record.error(
                    f"{len(cells)} cells for {len(roles)} columns. Quote any cell that holds {separator!r}."
                )
            if (
                all(_plain(record.cells.get(role, "")) == _plain(names[role]) for role in required)
                and len(required) > 1
            ):
                raise record.error("the header is repeated here.")
            yield record


def _json_lines(path: Path, text: str, names: dict[str, str]) -> Iterator[Record]:
    role_of = {_plain(name): role for role, name in names.items()}
    for line, content in enumerate(text.split("\n"), 1):
        if content.strip():
            cells: dict[str, str] = {}
            record = Record(path, line, cells)
            try:
                pairs = json.loads(
                    content, object_pairs_hook=tuple, parse_float=str, parse_int=str, parse_constant=lambda _: None
                )
            except (ValueError, RecursionError) as error:
                raise record.error(f"this is not JSON ({error}). Each line must be one object.") from error
            if not isinstance(pairs, tuple):
                raise record.error("each line must be one JSON object.")
            for key, value in pairs:
                if (role := role_of.get(_plain(key))) and value is not None:
                    if role in cells or isinstance(value, tuple | list):
                        raise record.error(f"{key} must appear once, as text or a number.")
                    cells[role] = str(value).strip()
            yield record


def read_table(
    path: Path, columns: Columns, required: Sequence[str], optional: Sequence[str] = (), headless: Sequence[str] = ()
) -> list[Record]:
    """`headless` gives the columns of a file that may lack a header; the last of them is a number."""
    names, text = {role: getattr(columns, role) for role in (*optional, *required)}, read_text(path)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        records = list(_json_lines(path, text, names))
    else:
        records = list(_delimited(path, text, names, required, headless))
    if not records:
        raise MocoError(f"{path} has no rows.")
    return records
