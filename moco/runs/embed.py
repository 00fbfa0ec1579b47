"""`moco embed`: features and names for a folder's files, a container's samples or a table's rows."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np

from moco.config.parse import Settings
from moco.data.containers.finding import PACKED, find_container
from moco.data.format_one import as_trained
from moco.data.readers import decode, recordings
from moco.data.readers.listing import endings_of, find_files
from moco.data.readers.sample import Sample
from moco.data.readers.tables import has_column, read_table
from moco.data.source import Items
from moco.data.sources import relations
from moco.data.sources.hold import hold_images, unreadable, unreadable_rows
from moco.data.sources.sentences import read_sentences
from moco.data.sources.tokens import Tokens
from moco.data.sources.windows import Windows, read_alike
from moco.errors import MocoError
from moco.evaluation.features import encode_items
from moco.runs.prefixes import with_prefixes
from moco.runs.start import backbone_name
from moco.runs.trained import Trained, load_trained
from moco.system.device import tune_process, upload
from moco.system.files import atomic, require_new

log = logging.getLogger("moco")
Named = tuple[Items, list[str]]
_NEVER_CUT = 1024  # characters of a name


def _files(trained: Trained, path: Path, suffixes: tuple[str, ...]) -> tuple[list[str], Path]:
    return (find_files(path, suffixes, trained.config.data), path) if path.is_dir() else ([str(path)], path.parent)


def _images(trained: Trained, path: Path) -> Named:
    config, spec = trained.config, trained.inputs[0]
    skip, one_image = config.data.bad_files == "skip", path.name.lower().endswith(endings_of((), config.data))
    samples: Sequence[Sample]
    if not (one_image and path.suffix == ".npy") and (container := find_container(path, config, tables=False)):
        bad = unreadable_rows(container, config.data, spec) if skip else np.empty(0, dtype=int)
        samples = container = container.take(np.delete(np.arange(len(container)), bad))
        names = container.names()
    else:
        paths, base = _files(trained, path, decode.SUFFIXES)
        samples = paths = sorted(set(paths) - unreadable(paths, config.data, spec)) if skip else paths
        names = [str(Path(name).relative_to(base)) for name in paths]
    if not names:
        raise MocoError(f"{path} holds no image that can be read.")
    return Items(len(names), hold_images(samples, config, trained.device, spec)[0].plain), names


def _series(trained: Trained, path: Path) -> Named:
    paths, base = _files(trained, path, recordings.SUFFIXES)
    windows = Windows(*read_alike(paths, trained.config.data, trained.inputs[0]), trained.device)
    windows.announce()
    names = [
        f"{Path(paths[index]).relative_to(base)}:{start}" for index, start in zip(windows.recording, windows.offset)
    ]
    return windows.items(), names


def _texts(trained: Trained, path: Path, gallery: bool) -> Named:
    config, side = trained.config, len(trained.inputs) - 1
    if trained.inputs[side]["entities"]:
        records = read_table(path, config.columns, relations.COLUMNS)
        return relations.relation_tokens(records, config, trained.device).items(), records.texts("text")
    if side and path.suffix.lower() != ".txt":
        texts = read_table(path, config.columns, ("caption",)).texts("caption")
    elif gallery and path.suffix.lower() != ".txt" and has_column(path, config.columns.second):
        texts = read_table(path, config.columns, ("second",)).texts("second")  # a corpus needs no questions
    else:
        table = read_sentences(path, config)
        texts = table.texts("second" if gallery and table.has("second") else "text")
    data, name = with_prefixes(config, trained.inputs[side]).data, backbone_name(config, trained.inputs, side)
    prefix = (data.passage_prefix if gallery else data.query_prefix) or ""
    tokens = Tokens([prefix + text for text in texts], name, config.data.max_tokens, trained.device)
    return tokens.items(view=side), texts


def _ids(trained: Trained, path: Path) -> list[Named]:
    """Each user and each item that the table mentions, once."""
    sides, found = ("user", "item"), []
    table = read_table(path, trained.config.columns, sides).with_ids(trained.config.data, *sides)
    for view, column in enumerate(sides):
        index = {name: row for row, name in enumerate(trained.inputs[view]["names"])}
        names = table.column(column).unique().to_pylist()
        if unknown := next((name for name in names if name not in index), None):
            row = table.column(column).index(unknown).as_py()
            raise table.error(row, f"the {column} {unknown} was not in the training data.")
        everyone = Items(len(index), lambda rows: upload(rows, trained.device), view)
        found.append((everyone.take(np.array([index[name] for name in names])), [f"{column}:{name}" for name in names]))
    return found


def read_named(trained: Trained, path: Path, gallery: bool = False) -> list[Named]:
    """Texts of a `gallery` are passages: the second of each pair, under the passages' prefix."""
    kinds = [spec["kind"] for spec in trained.inputs]
    pictures = path.name.lower().endswith((*decode.SUFFIXES, *PACKED)) and path.suffix.lower() != ".parquet"
    if kinds[0] == "image" and (len(kinds) == 1 or path.is_dir() or pictures):
        return [_images(trained, path)]
    if kinds[0] == "series":
        return [_series(trained, path)]
    if path.is_dir():
        raise MocoError(f"{path} is a folder, and this encoder reads a table. Name the file.")
    return _ids(trained, path) if kinds[0] == "id" else [_texts(trained, path, gallery)]


def _name_arrays(names: list[str]) -> dict[str, np.ndarray]:
    """NumPy pads every string to the longest, so a name far longer than the rest is cut, and kept whole apart."""
    width = max(_NEVER_CUT, 8 * sum(map(len, names)) // len(names))
    long = {row: name for row, name in enumerate(names) if len(name) > width}
    if not long:
        return {"names": np.array(names)}
    log.warning("%d of the names are cut to %d characters. `long_names` has them whole.", len(long), width)
    return {"names": np.array(names, dtype=f"U{width}"), "long_names": np.array(json.dumps(long, ensure_ascii=False))}


def _write_arrays(out: Path, arrays: dict[str, np.ndarray]) -> None:
    """An .npz in which only text is compressed: it is mostly padding, and features would gain little."""
    with atomic(out) as file, ZipFile(file, "w", compresslevel=1) as archive:
        for name, array in arrays.items():
            archive.compression = ZIP_DEFLATED if array.dtype.kind == "U" else ZIP_STORED
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def load_for_encoding(run: Path, overrides: Settings) -> Trained:
    trained = load_trained(run, overrides, {"train.precision": "fp32", "data.stream": True})
    if trained.inputs[0]["kind"] != "image":  # the types of file that a run listed mattered only for its split
        trained = replace(trained, config=as_trained(trained.config, trained.inputs[0]))
    tune_process(trained.device, trained.config.train.precision)
    return trained


def embed(run: Path, path: Path, out: Path, overrides: Settings) -> None:
    if not path.exists():
        raise MocoError(f"{path} does not exist.")
    require_new(out)
    trained = load_for_encoding(run, overrides)
    parts = read_named(trained, path)
    names = [name for _, some in parts for name in some]
    if not names:
        raise MocoError(f"{path} holds nothing to encode.")
    encoded = [encode_items(trained.encoder, items, trained.config.eval.layer).numpy() for items, _ in parts]
    features = encoded[0] if len(encoded) == 1 else np.concatenate(encoded)
    _write_arrays(out, {"features": features, **_name_arrays(names)})
    log.info("Wrote %d × %d features to %s", *features.shape, out)
