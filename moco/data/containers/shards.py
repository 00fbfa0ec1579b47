"""Tar shards as WebDataset writes them: KEY.jpg with KEY.cls. They are read in place."""

import json
import posixpath
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from moco.config.schema import Config
from moco.data.containers.cache import indexed
from moco.data.containers.part import Part, byte_ranges, index_of
from moco.data.notices import is_hidden, printable
from moco.data.readers.decode import SUFFIXES
from moco.errors import MocoError

COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_COMPRESSORS = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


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
        if len(end := file.read(1 << 20)) < tarfile.BLOCKSIZE or end.strip(b"\0"):
            raise tarfile.ReadError("it does not end as an archive does")
    except tarfile.TarError as error:
        raise MocoError(f"{path} is cut short, damaged or no tar file ({error}). Copy it again.") from error


def _index(path: Path, image: str | None, label: str) -> pa.Table:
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
        table = index_of(images(file))
    if not names and (unread or labels):
        held = ", ".join(list(unread)[:8]) or "labels"
        raise MocoError(f"{path} holds no images, only {held}. Set columns.image to the ending to read.")
    unread["labels without an image"] = len(labels.keys() - names.keys())
    table = table.append_column("name", pa.array(names.values(), pa.string()))
    table = table.append_column("folder", pa.array(map(posixpath.dirname, names), pa.string()))
    if labels:
        table = table.append_column("label", pa.array((labels.get(key, "") for key in names), pa.string()))
    return table.replace_schema_metadata({"unread": json.dumps(+unread)})


def open_shard(path: Path, config: Config) -> list[Part]:
    """`columns.image` and `columns.label`, where they are set, are endings."""
    image, label = (name.lower().lstrip(".") for name in (config.columns.image, config.columns.label))
    endings = None if image == "image" else image, "cls" if label == "label" else label
    index, _ = indexed(path, endings, lambda _: _index(path, *endings))
    names = index["name"]
    sample = byte_ranges(path, index, lambda row: f"{path}:{names[row].as_py()}")
    return [Part(path, index, sample, unread=json.loads(index.schema.metadata[b"unread"]))]
