"""Whether a path is an image folder or a container, and which files make up the container."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from moco.config.schema import Config
from moco.data.containers import arrays, shards, tabular
from moco.data.containers.container import Container
from moco.data.containers.part import Part
from moco.data.containers.upkeep import remove_old
from moco.data.holdout import split_called
from moco.data.notices import counted, is_hidden, is_note, leave_out, some
from moco.data.readers import decode
from moco.data.readers.listing import endings_of, walk
from moco.errors import MocoError

log = logging.getLogger("moco")
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")
# Of several kinds in one folder, the first is read: tools leave Parquet beside shards, and tables beside anything.
_OPENERS: dict[tuple[str, ...], Callable[[Path, Config], list[Part]]] = {
    (".tar", *shards.COMPRESSED): shards.open_shard,
    (".parquet", ".pq"): tabular.open_parquet,
    (".npz",): arrays.open_npz,
    (".npy",): arrays.open_npy,
    _TABLES: tabular.open_table,
}
PACKED = tuple(ending for endings in _OPENERS for ending in endings if ending not in _TABLES)


def _ending(paths: list[Path], endings: tuple[str, ...]) -> list[Path]:
    return [path for path in paths if path.name.lower().endswith(endings)]


def _has_images(table: Path, config: Config) -> bool:
    """Whether a table that cannot be read has the column all the same, and so cannot be passed over."""
    with suppress(OSError), table.open(encoding="utf-8-sig", errors="replace") as file:
        cells = re.split(r"[,;|:{\t\n]", file.read(4096))
        return config.columns.image.casefold() in {cell.strip('" ').casefold() for cell in cells}
    return False


def _tables_beside_images(root: Path, config: Config) -> list[Part]:
    """Tables of paths at the top of an image folder, unless class folders under `train/` say it all."""
    entries = sorted(path for path in root.iterdir() if not is_hidden(path.name))
    train = [path for path in entries if path.is_dir() and split_called([path.name], config.data) == "train"]
    if train and any(path.is_dir() and not is_hidden(path.name) for path in train[0].iterdir()):
        return []
    parts, others = [], []
    for path in _ending(entries, _TABLES):
        try:
            (part,) = tabular.open_table(path, config)
        except MocoError as error:
            if _has_images(path, config):
                raise MocoError(f"{error}\nTo read the folder's images without it, set data.suffixes.") from error
            others.append(path)
            continue
        if any(os.path.isfile(str(part.sample(row))) for row in range(min(100, len(part.index)))):
            parts.append(part)
        else:
            others.append(path)
    if parts:
        log.info("Only the images that these tables name are read. To read the whole folder, set data.suffixes.")
        leave_out(others, "with no paths of images in columns.image", "table")
    return parts


def _without_companions(files: list[Path], config: Config) -> list[Path]:
    """Arrays of labels are read with their images, and a compressed shard may lie beside its plain copy."""
    labels = {arrays.labels_beside(path, config) for path in _ending(files, (".npy",))}
    plain = {path.with_suffix("") for path in _ending(files, (".tar",))}
    copies = {
        path
        for ending in shards.COMPRESSED
        for path in _ending(files, (ending,))
        if path.with_name(path.name[: -len(ending)]) in plain
    }
    leave_out(sorted(copies), "with a plain copy", "compressed shard")
    return [path for path in files if path not in labels and path not in copies]


def _parts(root: Path, config: Config, tables: bool) -> list[Part] | None:
    files, data = [root], config.data
    if root.is_dir():
        wanted, files = endings_of(decode.SUFFIXES, data), []
        kinds = tuple(ending for ending in wanted if ending in (*PACKED, *_TABLES) and ending != ".npy")
        for path in walk(root):
            if not kinds and path.lower().endswith(wanted):
                return (_tables_beside_images(root, config) or None) if tables and not data.suffixes else None
            files += [Path(path)] * (not is_note(os.path.basename(path)))
        files = _without_companions(sorted(files), config)
    else:
        kinds = ()
    for endings, opener in _OPENERS.items():
        if chosen := _ending(_ending(files, kinds) if kinds else files, endings):
            if opener is arrays.open_npy:
                _refuse_class_folders(root, chosen, config)
            leave_out(sorted(set(files) - set(chosen)), f"beside the {chosen[0].suffix} files")
            return [part for path in chosen for part in opener(path, config)]
    return None


def _refuse_class_folders(root: Path, files: list[Path], config: Config) -> None:
    """The bands of one image would pass for as many grey images."""
    for path in files if root.is_dir() else ():
        if path.parent != root and not split_called([path.parent.name], config.data):
            raise MocoError(
                f"{path} lies in a folder that is named for no split. Where each file is one image, set "
                "data.suffixes=npy. Arrays of many images belong in data.root itself, or in its split folders."
            )


def find_container(root: Path, config: Config, tables: bool = True) -> Container | None:
    """None for a folder of image files. Without `tables`, also if tables of their paths lie beside them."""
    if (parts := _parts(root, config, tables)) is None:
        return None
    remove_old()
    container = Container.of(root if root.is_dir() else root.parent, parts)
    if not len(container):
        raise MocoError(f"{root} holds no samples.")
    if len({"path" in part.index.column_names for part in parts}) > 1:
        raise MocoError(f"Some tables in {root} hold images, and others their paths. Keep one kind there.")
    log.info("Read %s: %s in %s.", root, counted(len(container), "sample"), some(list(map(container.title, parts)), 3))
    if unread := sum((Counter(part.unread) for part in parts), Counter()):
        log.warning("Left out of %s: %s.", root, some([f"{count:,} {what}" for what, count in unread.items()], 8))
    return container
