"""A user's images as one table, whether they are loose files, are named by tables, or are packed many to a file."""

import logging
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moco.config.schema import Config, Data
from moco.data.evidence import name_files, name_folders, split_in, splits_called, stem_of
from moco.data.images import formats
from moco.data.known import Known
from moco.data.notices import counted, leave_out, some
from moco.data.readers import arrays, packed, parquet
from moco.data.readers.files import arrow_names, ending_in, endings_of, folders_of, is_note, list_files, loose_files
from moco.data.readers.tables import read_table, with_ids
from moco.data.table import TRAIN, SampleTable, distinct
from moco.errors import MocoError

log = logging.getLogger("moco")
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")
_MISSING = ("na", "n/a", "#n/a", "nan", "null", "none")
_MASK = r"(mask|seg|segmentation|label|gt)s?"
FEW_LOST, SHARE_LOST = 10, 0.01  # to lose more files than both is to have other data


def _read_paths(path: Path, config: Config) -> SampleTable:
    return with_ids(read_table(path, config.columns, ("image",), ("label", "split")), config.data, "label")


def _read_parquet(path: Path, config: Config) -> SampleTable:
    table = packed.read_parquet(path, config)
    return _read_paths(path, config) if table is None else table


# Of several kinds in one folder, the first is read: tools leave Parquet beside shards, and tables beside anything.
_READERS: dict[tuple[str, ...], Callable[[Path, Config], SampleTable]] = {
    (".tar", *packed.COMPRESSED): packed.read_shard,
    parquet.SUFFIXES: _read_parquet,
    (".npz",): arrays.read_npz,
    (".npy",): arrays.read_npy,
    _TABLES: _read_paths,
}
PACKED = tuple(ending for endings in _READERS for ending in endings if ending not in _TABLES)


def with_paths(table: SampleTable) -> SampleTable:
    """For tables that name images, each from its own folder. What all the paths begin with says nothing of a split."""
    folders = [str(file.path.parent) for file in table.files]
    names = zip(table.file.tolist(), table.texts("image"))
    paths = [os.path.join(folders[file], name.replace("\\", "/")).removeprefix("./") for file, name in names]
    own, folder_of = distinct(pa.chunked_array([folders_of(paths)]))
    own = list(map(os.path.abspath, own))
    start = len(os.path.commonpath(own).rstrip("/")) + 1
    table = table.with_cells(folder=pa.array([folder[start:] for folder in own]).take(folder_of))
    return replace(table, paths=np.array(paths, dtype=object))


def _with_labels(table: SampleTable, config: Config, known: Known) -> SampleTable:
    """An empty label and -1 are none, and so is NA among numbers."""
    if not table.has("label"):
        if config.columns.label != "label":
            raise MocoError(
                f"{config.data.root} has no labels named {config.columns.label}. Correct columns.label, or unset it."
            )
        return table
    values, value_of = distinct(table.cells["label"])
    classes = [value for value in values if value not in ("", "-1")]
    numbers = [name for name in classes if name.isdecimal()]
    missing = [name for name in classes if name.lower() in _MISSING and known.rules.checks_files]
    if len(numbers) + len(missing) == len(classes):
        classes = sorted(numbers, key=int)
    label_of = {name: label for label, name in enumerate(classes)}
    return replace(table, labels=np.array([label_of.get(value, -1) for value in values])[value_of], classes=classes)


def _joined(root: Path, tables: Sequence[SampleTable], config: Config, known: Known) -> SampleTable:
    if len({table.unit for table in tables}) > 1:
        raise MocoError(f"Some tables in {root} hold images, and others their paths. Keep one kind there.")
    table = SampleTable.joined(tables).below(root)
    if not len(table):
        raise MocoError(f"{root} holds no samples.")
    log.info("Read %s: %s in %s.", root, counted(len(table), "sample"), some([file.name for file in table.files], 3))
    if unread := sum((Counter(file.unread) for file in table.files), Counter()):
        log.warning("Left out of %s: %s.", root, some([f"{count:,} {what}" for what, count in unread.items()], 8))
    return _with_labels(with_paths(table) if table.unit == "line" else table, config, known)


def _names_images(path: Path, config: Config) -> bool:
    """Whether a table that cannot be read has the column all the same, and so cannot be passed over."""
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        cells = re.split(r"[,;|:{\t\n]", file.read(4096))
        return config.columns.image.casefold() in {cell.strip('" ').casefold() for cell in cells}
    return False


def _require_meant(table: SampleTable, root: Path, images: list[str], data: Data) -> None:
    """A table that names only some of the images may be a list of favourites, or of mistakes."""
    assert table.paths is not None
    places = [file.place for file in table.files]
    splits = set(name_files(places, data))
    if TRAIN in splits and (max(splits) > TRAIN or any(splits_called([stem_of(place)], data) for place in places)):
        return
    named, base = set(map(os.path.abspath, table.paths)), os.path.abspath(root)
    folders = sorted(set(map(posixpath.dirname, images)))
    held_out = {folder for folder, own in zip(folders, name_folders(folders, data)) if own.split > TRAIN}
    unnamed = [name for name in images if f"{base}/{name}" not in named and posixpath.dirname(name) not in held_out]
    if unnamed:
        raise MocoError(
            f"{some(places, 3)} in {root} leaves out {len(unnamed):,} of its {len(images):,} images, "
            f"such as {unnamed[0]}. To read those that it names, set data.suffixes={Path(places[0]).suffix[1:]}. "
            f"To read the whole folder, set data.suffixes={Path(unnamed[0]).suffix[1:]}."
        )


def _require_no_splits(tables: list[Path], images: list[str], data: Data) -> None:
    """Tables that cannot be matched to the images may be all that says which of them are held out."""
    held_out = [path for path in tables if split_in(path.stem, data) > TRAIN]
    folders = sorted(set(map(posixpath.dirname, images))) if held_out else []
    if held_out and not any(own.split > TRAIN for own in name_folders(folders, data)):
        raise MocoError(
            f"{held_out[0]} looks like a held-out split, but has no paths of images in columns.image. Name that "
            "column; its paths start from the table's folder. To train on all images, set "
            f"data.suffixes={Path(images[0]).suffix[1:]}."
        )


def _tables_beside(root: Path, names: list[str], images: list[str], config: Config, known: Known) -> SampleTable | None:
    """Tables of paths at the top of an image folder, unless class folders under `train/` say it all."""
    tops = {name.partition("/")[0] for name in names if name.count("/") > 1} if len(names) > len(images) else None
    if tops is None or any(splits_called([top], config.data) == [TRAIN] for top in tops):
        return None
    candidates = [root / name for name in ending_in(names, _TABLES) if "/" not in name]
    tables, others = [], []
    for path in candidates:
        try:
            table = _read_paths(path, config)
        except MocoError as error:
            if _names_images(path, config):
                raise MocoError(f"{error}\nTo read the folder's images without it, set data.suffixes.") from error
            others.append(path)
            continue
        if any(os.path.isfile(root / name.replace("\\", "/")) for name in table.cells["image"][:100].to_pylist()):
            tables.append(table)
        else:
            others.append(path)
    if not tables:
        if known.rules.checks_files and not config.data.files:
            _require_no_splits(others, images, config.data)
        if others:
            log.warning(
                "%s: no labels are read, since columns.image has no paths of images from there.", some(others, 3)
            )
        return None
    log.info("Only the images that these tables name are read. To read the whole folder, set data.suffixes.")
    leave_out(others, "with no paths of images in columns.image", "table")
    table = _joined(root, tables, config, known)
    if known.rules.checks_files and not config.data.files:
        _require_meant(table, root, images, config.data)
    return table


def refuse_masks(root: str, images: np.ndarray) -> None:
    """Such as `7_mask.png` beside `7.png`, or `masks/7.png` beside `images/7.jpg`."""
    pattern = rf"[_.-]{_MASK}\.\w+$|(^|/){_MASK}/"
    suspect = pc.match_substring_regex(arrow_names(images), pattern, ignore_case=True).to_numpy(zero_copy_only=False)
    if not suspect.any():
        return
    stems = {stem_of(name) for name, is_suspect in zip(images, suspect) if not is_suspect}
    suspects = [images[row] for row in np.flatnonzero(suspect)]
    masks = [name for name in suspects if re.sub(rf"(?i)[_.-]{_MASK}$", "", stem_of(name)) in stems]
    if 2 * len(masks) >= len(stems) > 0:
        raise MocoError(
            f"{os.path.join(root, masks[0])} and {len(masks) - 1:,} more look like masks of the images beside them. "
            "Choose the images in data.files, or read all with data.files=*."
        )


def _with_lost_files(images: list[str], data: Data, known: Known) -> list[str]:
    """With `data.bad_files=skip`, a run resumes from the listing that it began with, though a few files are gone."""
    before = known.manifest.inventory if known.manifest and data.bad_files == "skip" else None
    gone = set(before.files).difference(images) if before and not before.unit else set()
    return sorted([*images, *gone]) if 0 < len(gone) <= max(FEW_LOST, SHARE_LOST * len(images)) else images


def _without_companions(root: Path, names: list[str], config: Config) -> list[str]:
    """Arrays of labels are read with their images, and a compressed shard may lie beside its plain copy."""
    labels = {str(arrays.labels_beside(Path(name), config)) for name in ending_in(names, (".npy",))}
    plain = {name[: -len(".tar")] for name in ending_in(names, (".tar",))}
    copies = [name for end in packed.COMPRESSED for name in ending_in(names, (end,)) if name[: -len(end)] in plain]
    leave_out([root / name for name in copies], "with a plain copy", "compressed shard")
    return sorted(set(names) - labels - set(copies) - {name for name in names if is_note(name)}, key=Path)


def _containers(
    root: Path, names: list[str], kinds: tuple[str, ...], config: Config, known: Known
) -> SampleTable | None:
    names = _without_companions(root, names, config)
    for endings, read in _READERS.items():
        if found := ending_in(ending_in(names, kinds) if kinds else names, endings):
            if read is arrays.read_npy:
                arrays.require_stacks(root, found, config.data, known.rules.checks_files)
            named = ending_in(names, formats.SUFFIXES) if read is _read_paths else ()  # by these tables, most likely
            others = sorted(set(names).difference(found, named))
            leave_out([root / name for name in others], f"beside the {Path(found[0]).suffix} files")
            return _joined(root, [read(root / name, config) for name in found], config, known)
    return None


def read_images(root: Path, config: Config, known: Known, plainly: bool = False) -> SampleTable:
    """`plainly` takes a folder's images whatever lies beside them, and one image alone, as `moco embed` does."""
    data, endings = config.data, endings_of(formats.SUFFIXES, config.data)
    if not root.is_dir():
        read = next((read for own, read in _READERS.items() if ending_in([root.name], own)), None)
        if plainly and (read is None or (read is arrays.read_npy and ".npy" in endings)):
            return loose_files(root.parent, [root.name], [root.name], endings)
        if read is None:
            raise MocoError(
                f"data.root: {root} is not a folder, nor a .parquet, .tar, .npy, .npz, .csv, .tsv or .jsonl file. "
                "If it is another archive, unpack it."
            )
        return _joined(root, [read(root, config)], config, known)
    names = list_files(root, data)
    kinds = tuple(ending for ending in endings if ending in (*PACKED, *_TABLES) and ending != ".npy")
    images = [] if kinds else ending_in(names, endings)
    if len(images) < len(names) and known.rules.checks_files and ".dcm" in endings:
        images = sorted(images + [name for name in set(names).difference(images) if formats.is_bare_dicom(root / name)])
    if not images:
        table = _containers(root, names, kinds, config, known)
    else:
        table = None if plainly or data.suffixes else _tables_beside(root, names, images, config, known)
    if table is not None:
        return table
    return loose_files(root, names, _with_lost_files(images, data, known), endings)
