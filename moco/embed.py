"""`moco embed`: features and names for a folder's files or a table's rows."""

import logging
from pathlib import Path

import numpy as np

from moco.build import backbone_name
from moco.config.parse import Settings
from moco.data import recordings, series
from moco.data.images import decode
from moco.data.images.folder import hold_images, unreadable
from moco.data.listing import find_files
from moco.data.source import Items
from moco.data.tables import read_table
from moco.data.text import relations
from moco.data.text.sentences import read_sentences
from moco.data.text.tokens import Tokens
from moco.device import tune_process, upload
from moco.errors import MocoError
from moco.evaluation.features import encode_items
from moco.files import atomic, require_new
from moco.trained import Trained, load_trained

log = logging.getLogger("moco")
Named = tuple[Items, list[str]]


def _files(path: Path, suffixes: tuple[str, ...]) -> tuple[list[str], Path]:
    return (find_files(path, suffixes), path) if path.is_dir() else ([str(path)], path.parent)


def _images(trained: Trained, path: Path) -> Named:
    paths, base = _files(path, decode.SUFFIXES)
    if trained.config.data.bad_files == "skip":
        paths = sorted(set(paths) - unreadable(paths, trained.config.data))
    images, _ = hold_images(paths, trained.config, trained.device, trained.inputs[0])
    return Items(len(paths), images.plain), [str(Path(name).relative_to(base)) for name in paths]


def _series(trained: Trained, path: Path) -> Named:
    paths, base = _files(path, recordings.SUFFIXES)
    windows = series.Windows(paths, trained.inputs[0]["window"], trained.device, trained.inputs[0])
    names = [
        f"{Path(paths[index]).relative_to(base)}:{start}" for index, start in zip(windows.recording, windows.offset)
    ]
    return windows.items(), names


def _texts(trained: Trained, path: Path) -> Named:
    config, side = trained.config, len(trained.inputs) - 1
    if trained.inputs[side]["entities"]:
        records = read_table(path, config.columns, relations.COLUMNS)
        return relations.relation_tokens(records, config, trained.device).items(), [r["text"] for r in records]
    if side and path.suffix.lower() != ".txt":
        texts = [record["caption"] for record in read_table(path, config.columns, ("caption",))]
    else:
        texts = [record["text"] for record in read_sentences(path, config)]
    tokens = Tokens(texts, backbone_name(config, trained.inputs, side), config.data.max_tokens, trained.device)
    return tokens.items(view=side), texts


def _ids(trained: Trained, path: Path) -> list[Named]:
    """Each user and each item that the table mentions, once."""
    records, found = read_table(path, trained.config.columns, ("user", "item")), []
    for view, column in enumerate(("user", "item")):
        index = {name: row for row, name in enumerate(trained.inputs[view]["names"])}
        for record in records:
            if record[column] not in index:
                raise record.error(f"the {column} {record[column]} was not in the training data.")
        names = list(dict.fromkeys(record[column] for record in records))
        everyone = Items(len(index), lambda rows: upload(rows, trained.device), view)
        found.append((everyone.take(np.array([index[name] for name in names])), [f"{column}:{name}" for name in names]))
    return found


def _read(trained: Trained, path: Path) -> list[Named]:
    kinds = [spec["kind"] for spec in trained.inputs]
    if kinds[0] == "image" and (len(kinds) == 1 or path.is_dir() or path.suffix.lower() in decode.SUFFIXES):
        return [_images(trained, path)]
    if kinds[0] == "series":
        return [_series(trained, path)]
    if path.is_dir():
        raise MocoError(f"{path} is a folder, and this encoder reads a table. Name the file.")
    return _ids(trained, path) if kinds[0] == "id" else [_texts(trained, path)]


def embed(run: Path, path: Path, out: Path, overrides: Settings) -> None:
    if not path.exists():
        raise MocoError(f"{path} does not exist.")
    require_new(out)
    trained = load_trained(run, overrides, {"train.precision": "fp32", "data.stream": True})
    tune_process(trained.device, trained.config.train.precision)
    parts = _read(trained, path)
    names = [name for _, some in parts for name in some]
    if not names:
        raise MocoError(f"{path} holds nothing to encode.")
    encoded = [encode_items(trained.encoder, items, trained.config.eval.layer).numpy() for items, _ in parts]
    features = encoded[0] if len(encoded) == 1 else np.concatenate(encoded)
    with atomic(out) as file:
        np.savez(file, features=features, names=np.array(names))
    log.info("Wrote %d × %d features to %s", *features.shape, out)
