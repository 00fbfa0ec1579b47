"""The columns of a Parquet file, found by their `columns.*` settings and read as text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from moco.data.notices import some
from moco.errors import MocoError

SUFFIXES = (".parquet", ".pq")


@contextmanager
def opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise MocoError(f"{path} is cut short, damaged or no Parquet file ({error}). Copy it again.") from error


def find_columns(path: Path, schema: pa.Schema, names: Mapping[str, str], required: Sequence[str]) -> dict[str, str]:
    """For each setting, the column that it names, in any letter case."""
    spelled = {name.casefold(): name for name in schema.names} | {name: name for name in schema.names}
    found = {role: own for role, name in names.items() if (own := spelled.get(name) or spelled.get(name.casefold()))}
    if missing := [role for role in required if role not in found]:
        raise MocoError(
            f"{path} has no column {names[missing[0]]}, only {some(schema.names, 12)}. Set columns.{missing[0]}."
        )
    if twice := [name for name in found.values() if schema.names.count(name) > 1]:
        raise MocoError(f"{path} has two columns named {twice[0]}. Rename one.")
    return found


def holds_lists(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def as_text(path: Path, table: pa.Table, role: str, name: str) -> pa.ChunkedArray:
    """An empty cell is "". Hugging Face's class numbers become the names that it stores with them."""
    cells = table[name]
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    try:
        text = pc.utf8_trim_whitespace(cells.cast(pa.string())).fill_null("")
    except pa.ArrowException as error:
        raise MocoError(f"{path}: {name} holds {cells.type}, not text or numbers. See columns.{role}.") from error
    with suppress(KeyError, TypeError, ValueError):
        classes = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"][name]["names"]
        if role == "label" and pa.types.is_integer(cells.type):
            numbers = pa.array([*map(str, range(len(classes))), "-1"])
            return pc.coalesce(pa.array([*classes, ""], pa.string()).take(pc.index_in(text, numbers)), text)
    return text
