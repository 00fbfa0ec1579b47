"""`moco embed`: features and names for a folder's files, a container's samples or a table's rows."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np

from moco.config.parse import Settings
from moco.data.images.formats import SUFFIXES
from moco.data.known import Known
from moco.data.readers.files import loose_files
from moco.data.readers.images import PACKED, read_images
from moco.data.readers.tables import has_column, holds_lines, read_table, with_ids
from moco.data.source import Items
from moco.data.sources.images import hold_images, unreadable
from moco.data.sources.interactions import SIDES
from moco.data.sources.series import Windows, list_recordings, read_alike
from moco.data.sources.text import RELATION, read_passages, read_sentences, relation_tokens
from moco.data.sources.tokens import Texts, Tokenizer, Tokens
from moco.data.spec import IdSpec, InputSpec, SeriesSpec, TextSpec
from moco.data.table import SampleTable
from moco.errors import MocoError
from moco.evaluation.features import encode_items
from moco.runs.start import backbone_name
from moco.runs.trained import Trained, load_trained
from moco.system.device import tune_process, upload
from moco.system.files import atomic, require_new

log = logging.getLogger("moco")
Named = tuple[Items, list[str]]
_NEVER_CUT = 1024  # characters of a name


def _spec[S: InputSpec](trained: Trained, kind: type[S], side: int = 0) -> S:
    return trained.known.resolve(kind, trained.config.data, side)


def _names(table: SampleTable) -> list[str]:
    """A file by its path or as its table names it, and a packed image by its container and its member or row."""
    if table.paths is not None:
        return table.texts("image") if table.unit else table.paths.tolist()
    own = table.cells["name"].to_pylist() if table.has("name") else table.number.tolist()
    files = [file.name for file in table.files]
    return [f"{files[file]}:{name}" for file, name in zip(table.file.tolist(), own)]


def _images(trained: Trained, path: Path) -> Named:
    config, known = trained.config, trained.known
    table = read_images(path, config, known, plainly=True)
    if config.data.bad_files == "skip":
        rows = np.arange(len(table))
        table, every = table.take(np.delete(rows, unreadable(table, rows, config.data, known))), len(table)
        log.warning("data.bad_files=skip left out %d of %d files.", every - len(table), every)
    if not len(table):
        raise MocoError(f"{path} holds no image that can be read.")
    return Items(len(table), hold_images(table, np.arange(0), config, trained.device, known).plain), _names(table)


def _series(trained: Trained, path: Path) -> Named:
    data = trained.config.data
    table = list_recordings(path, data) if path.is_dir() else loose_files(path.parent, [path.name], [path.name], ())
    files = _names(table)
    recordings, spec = read_alike([Path(table.base, name) for name in files], data, _spec(trained, SeriesSpec))
    windows = Windows(recordings, spec, trained.device)
    windows.announce()
    places = zip(windows.recording.tolist(), windows.offset.tolist())
    return windows.items(), [f"{files[index]}:{start}" for index, start in places]


def _texts(trained: Trained, path: Path, gallery: bool) -> Named:
    config, side = trained.config, len(trained.inputs) - 1
    spec = _spec(trained, TextSpec, side)
    tokenizer = Tokenizer(backbone_name(config, trained.inputs, side), spec, trained.device)
    if spec.entities:
        table = read_table(path, config.columns, RELATION)
        return relation_tokens(table, tokenizer).items(), table.texts("text")
    if spec.query_prefix is not None and not holds_lines(path, config.columns):  # a table of passages alone
        gallery |= has_column(path, config.columns.second) and not has_column(path, config.columns.text)
    if side and path.suffix.lower() != ".txt":
        cells = read_table(path, config.columns, ("caption",)).column("caption")
    elif gallery and (holds_lines(path, config.columns) or has_column(path, config.columns.second)):
        cells = read_passages(path, config).column("second")  # a corpus needs no questions
    else:
        table = read_sentences(path, config)
        cells = table.column("second" if gallery and table.has("second") else "text")
    tokens = Tokens(Texts.of(cells), tokenizer, use="passage" if gallery else "query")
    return tokens.items(view=side), cells.to_pylist()


def _ids(trained: Trained, path: Path) -> list[Named]:
    """Each user and each item that the table mentions, once."""
    table, found = with_ids(read_table(path, trained.config.columns, SIDES), trained.config.data, *SIDES), []
    for view, column in enumerate(SIDES):
        index = {name: row for row, name in enumerate(_spec(trained, IdSpec, view).names)}
        names = table.column(column).unique().to_pylist()
        if unknown := next((name for name in names if name not in index), None):
            row = table.column(column).index(unknown).as_py()
            raise table.error(row, f"the {column} {unknown} was not in the training data.")
        everyone = Items(len(index), lambda rows: upload(rows, trained.device), view)
        found.append((everyone.take(np.array([index[name] for name in names])), [f"{column}:{name}" for name in names]))
    return found


def read_named(trained: Trained, path: Path, gallery: bool = False) -> list[Named]:
    """Texts of a `gallery` are passages: the second of each pair, under the passages' prefix."""
    kinds = [spec.kind for spec in trained.inputs]
    pictures = path.name.lower().endswith((*SUFFIXES, *PACKED)) and path.suffix.lower() != ".parquet"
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
    trained = load_trained(run, overrides, {"train.precision": "fp32", "data.stream": True, "data.files": None})
    # Text and readings are parsed as in training. Which files a run listed mattered only for its own split.
    config = trained.config if trained.inputs[0].kind == "image" else trained.known.rules.applied(trained.config)
    trained = replace(trained, config=config, known=Known(trained.inputs))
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
