"""Image files that are packed many to a file: tar shards as WebDataset writes them, and Parquet."""

import json
import logging
import os
import posixpath
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from moco.config.schema import Config
from moco.data.cache import indexed, state_of
from moco.data.content import key_of
from moco.data.images.formats import DESCRIPTION, SUFFIXES, describe
from moco.data.notices import printable
from moco.data.readers import parquet
from moco.data.readers.files import folders_of, is_hidden
from moco.data.table import File, Sample, SampleTable
from moco.errors import MocoError
from moco.system.files import atomic
from moco.system.printing import Ticker

log = logging.getLogger("moco")
COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
SEVERAL_LABELS = "%s has several labels for each image. It is trained on without them, and they cannot be scored."
_COMPRESSORS = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_INDEX = pa.schema({"offset": pa.int64(), "size": pa.int64()} | DESCRIPTION)
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def changed(path: Path) -> MocoError:
    return MocoError(f"{path} has changed or gone since it was opened. Restore it, and run the same command.")


def _index_of(path: Path, images: Iterable[tuple[int, bytes]]) -> pa.Table:
    """From the offset and the bytes of each image."""
    rows = ((offset, len(content), *describe(content)) for offset, content in images)
    ticker, batches = Ticker(f"Reading the megabytes of {path}", path.stat().st_size >> 20), []
    while batch := list(islice(rows, 4096)):
        batches.append(pa.record_batch(list(map(list, zip(*batch))), _INDEX))
        ticker.advance((batch[-1][0] >> 20) - ticker.done)
    return pa.Table.from_batches(batches, _INDEX).combine_chunks()


def _members(path: Path, file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    if file.read(8).startswith(_COMPRESSORS):
        raise MocoError(
            f"{path} is compressed, so its samples cannot be read in any order. "
            "Decompress it to a plain .tar (gunzip, unxz or unzstd), or unpack it."
        )
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            yield from archive
            file.seek(archive.offset)
        # tarfile stops in silence at a cut or a bad header. A whole archive ends in zeros, and nothing else.
        end = file.read(1 << 20)
        if len(end) < tarfile.BLOCKSIZE or end.strip(b"\0"):
            raise tarfile.ReadError("it does not end as an archive does")
    except tarfile.TarError as error:
        raise MocoError(f"{path} is cut short, damaged or no tar file ({error}). Copy it again.") from error


def _index_shard(path: Path, image: str | None, label: str) -> pa.Table:
    names: dict[str, str] = {}  # by key, as the labels are
    labels: dict[str, str] = {}
    unread: Counter[str] = Counter()

    def images(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
        for member in _members(path, file):
            name = printable(posixpath.normpath(member.name))
            if member.isdir() or any(map(is_hidden, name.split("/"))):
                continue
            stem, _, ending = posixpath.basename(name).partition(".")
            key, ending = posixpath.join(posixpath.dirname(name), stem), ending.lower()
            wanted = ending == image if image else f".{ending}".endswith(SUFFIXES)
            if not member.isfile() or member.issparse():
                unread["links or special files"] += 1
            elif not wanted and ending != label:
                unread[f"*.{ending} files"] += 1
            else:
                file.seek(member.offset_data)
                content = file.read(member.size)
                if not wanted:
                    labels[key] = content.decode("utf-8-sig", "backslashreplace").strip()
                elif key in names:
                    raise MocoError(
                        f"{path} has two images of one sample, {names[key]} and {name}. "
                        "Set columns.image to the ending to read, or give each its own name before the first dot."
                    )
                else:
                    names[key] = name
                    yield member.offset_data, content

    with path.open("rb") as file:
        index = _index_of(path, images(file))
    if not names and (unread or labels):
        held = ", ".join(list(unread)[:8]) or "labels"
        raise MocoError(f"{path} holds no images, only {held}. Set columns.image to the ending to read.")
    unread["labels without an image"] = len(labels.keys() - names.keys())
    index = index.append_column("name", pa.array(names.values(), pa.string()))
    index = index.append_column("folder", folders_of(names))
    if labels:
        index = index.append_column("label", pa.array((labels.get(key, "") for key in names), pa.string()))
    return index.replace_schema_metadata({"unread": json.dumps(+unread)})


def read_shard(path: Path, config: Config) -> SampleTable:
    """KEY.jpg with KEY.cls, read in place. `columns.image` and `columns.label`, where they are set, are endings."""
    image, label = (name.lower().lstrip(".") for name in (config.columns.image, config.columns.label))
    endings = None if image == "image" else image, "cls" if label == "label" else label
    index, _ = indexed(path, endings, lambda _: _index_shard(path, *endings))
    offsets, sizes, keys = (index[name].to_numpy() for name in ("offset", "size", "key"))
    names, state = index["name"], state_of(path.stat())

    def load(row: int) -> bytes:
        """The file is opened for each read, so that any number of shards and threads need no handles."""
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            content = os.pread(file.fileno(), sizes[row], offsets[row])
            if state_of(os.fstat(file.fileno())) == state or key_of(content) == keys[row]:
                return content
        raise changed(path)

    file = File(
        path,
        sample=lambda row: Sample(f"{path}:{names[row]}", partial(load, row)),
        unread=json.loads(index.schema.metadata[b"unread"]),
    )
    return SampleTable.of(file, index.drop_columns(["offset", "size"]), "sample")


def _unpack(path: Path, column: str, copy: Path) -> pa.Table:
    """Parquet decodes a whole row group to give one row, so the images are copied out once, end to end."""

    def written(out: BinaryIO) -> Iterator[tuple[int, bytes]]:
        with parquet.opened(path) as file:
            for batch in file.iter_batches(64, columns=[column], use_threads=False):
                cells = batch[column]
                for cell in (pc.struct_field(cells, "bytes") if pa.types.is_struct(cells.type) else cells).to_pylist():
                    yield out.tell(), cell or b""
                    out.write(cell or b"")

    with atomic(copy) as out:
        index = _index_of(path, written(out))
        if len(index) and not out.tell():
            raise MocoError(f"{path} holds no bytes in {column}. Embed the images, or save their paths as text.")
    return index


def read_parquet(path: Path, config: Config) -> SampleTable | None:
    """None where the column holds the images' paths, as any other table may."""
    with parquet.opened(path) as file:
        schema, names = file.schema_arrow, {role: getattr(config.columns, role) for role in ("image", "label", "split")}
        found = parquet.find_columns(path, schema, names, ("image",))
        unread = {
            f"cells of the column {name}": file.metadata.num_rows for name in schema.names if name not in found.values()
        }
        column = found.pop("image")
        cells = file.read(list(dict.fromkeys(found.values())), use_threads=False)
    kind = schema.field(column).type
    if kind in (pa.string(), pa.large_string(), pa.string_view()) or pa.types.is_dictionary(kind):
        return None
    has_bytes = pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0
    if (kind.field("bytes").type if has_bytes else kind) not in _BYTES:
        raise MocoError(f"{path}: {column} holds {kind}, not the bytes or paths of image files. See columns.image.")
    index, copy = indexed(path, column, lambda copy: _unpack(path, column, copy))
    for role, name in found.items():
        if role == "label" and parquet.holds_lists(cells[name].type):
            if pc.max(pc.list_value_length(cells[name])).as_py() != 1:
                log.warning(SEVERAL_LABELS, path)
                continue
            cells = cells.set_column(
                cells.column_names.index(name),
                name,
                pc.list_element(pc.list_slice(cells[name], 0, 1, return_fixed_size_list=True), 0),
            )
        index = index.append_column(role, parquet.as_text(path, cells, role, name))
    with pa.memory_map(str(copy)) as mapped:  # the map outlives the name, which a later indexing may give to a new copy
        content = memoryview(mapped.read_buffer())
    offsets, sizes = index["offset"].to_numpy(), index["size"].to_numpy()

    def sample(row: int) -> Sample:
        return Sample(f"{path}:{row}", content[offsets[row] : offsets[row] + sizes[row]].tobytes)

    return SampleTable.of(File(path, sample=sample, unread=unread), index.drop_columns(["offset", "size"]), "sample")
