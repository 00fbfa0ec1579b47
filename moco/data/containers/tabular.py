"""Tables of images: Parquet that holds their bytes, and any table that holds their paths."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from moco.config.schema import Config
from moco.data.containers.cache import indexed
from moco.data.containers.part import Part, byte_ranges, index_of
from moco.data.readers import parquet
from moco.data.readers.records import Table
from moco.data.readers.tables import read_table
from moco.errors import MocoError
from moco.system.files import atomic

_OPTIONAL = ("label", "split")
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def _of_paths(table: Table, config: Config) -> list[Part]:
    path, table = table.paths[0], table.with_ids(config.data, "label")
    paths = [str(path.parent / name.replace("\\", "/")) for name in table.texts("image")]
    cells = {role: table.cells[role] for role in _OPTIONAL if table.has(role)}
    index = pa.table({"name": table.cells["image"], "path": paths, "line": table.lines} | cells)
    return [Part(path, index, paths.__getitem__)]


def open_table(path: Path, config: Config) -> list[Part]:
    return _of_paths(read_table(path, config.columns, ("image",), _OPTIONAL), config)


def _cells(path: Path, column: str) -> Iterator[bytes | None]:
    with parquet.opened(path) as file:
        for batch in file.iter_batches(64, columns=[column], use_threads=False):
            cells = batch[column]
            yield from (pc.struct_field(cells, "bytes") if pa.types.is_struct(cells.type) else cells).to_pylist()


def _unpack(path: Path, column: str, copy: Path) -> pa.Table:
    """Parquet decodes a whole row group to give one row, so the images are copied out once, end to end."""

    def written(out: BinaryIO) -> Iterator[tuple[int, bytes]]:
        for cell in _cells(path, column):
            yield out.tell(), cell or b""
            out.write(cell or b"")

    with atomic(copy) as out:
        index = index_of(written(out))
        if len(index) and not out.tell():
            raise MocoError(f"{path} holds no bytes in {column}. Embed the images, or save their paths as text.")
    return index


def open_parquet(path: Path, config: Config) -> list[Part]:
    names = {role: getattr(config.columns, role) for role in ("image", *_OPTIONAL)}
    with parquet.opened(path) as file:
        schema = file.schema_arrow
        found = parquet.find_columns(path, schema, names, ("image",))
        unread = {f"cells of the column {name}": file.metadata.num_rows for name in schema.names}
        column = found.pop("image")
        cells = file.read(list(dict.fromkeys(found.values())), use_threads=False)
    kind = schema.field(column).type
    if kind in (pa.string(), pa.large_string(), pa.string_view()) or pa.types.is_dictionary(kind):
        return _of_paths(parquet.read_parquet(path, names, ("image",)), config)
    if (
        kind.field("bytes").type if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0 else kind
    ) not in _BYTES:
        raise MocoError(f"{path}: {column} holds {kind}, not the bytes or paths of image files. See columns.image.")
    index, copy = indexed(path, column, lambda copy: _unpack(path, column, copy))
    for role, name in found.items():
        index = index.append_column(role, parquet.as_text(path, cells, role, name))
    for name in {column, *found.values()}:
        del unread[f"cells of the column {name}"]
    return [Part(path, index, byte_ranges(copy, index, lambda row: f"{path}:{row}"), unread=unread)]
