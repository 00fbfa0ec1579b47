"""One random data set, under awkward names, is the same data in every layout."""

import csv
import io
import json
import logging
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from moco.config import registry
from moco.errors import MocoError
from moco.evaluation.features import encode_items
from moco.runs.build import build_encoder
from moco.runs.opening import build_source
from tests.data.test_containers import write_tar
from tests.helpers import CPU, config

CLASSES = [
    "train",
    "test",
    "val",
    "Dev",
    "bullet_train",
    "test tube",
    "café",
    "no\xa0break",
    "a,b",
    "10",
    "9",
    "labels",
]
STEMS = ["train", "test", "val_", "image ", "é\xa0", "x,y", "test-train-"]
SPELLINGS = {"train": ["train", "Training"], "validation": ["val", "DEV", "validation"], "test": ["test", "Testing"]}
ROOTS = ["d", "test", "my train set/val"]


class Row(NamedTuple):
    split: str
    folder: str  # how the split is spelt
    label: str
    name: str
    pixels: np.ndarray

    @property
    def path(self):
        return f"{self.folder}/{self.label}/{self.name}.png"

    @property
    def png(self):
        Image.fromarray(self.pixels).save(file := io.BytesIO(), "PNG")
        return file.getvalue()


def random_rows(random):
    """In the order that a folder gives them. Some images recur, within a split and across splits."""
    classes, pool = random.choice(CLASSES, 3, replace=False), random.integers(0, 256, (160, 8, 8, 3), dtype=np.uint8)
    splits, rows = [("train", "test"), ("train", "validation", "test"), ("train", "validation")][random.integers(3)], []
    for split in splits:
        folder = random.choice(SPELLINGS[split])
        for index in range(60 if split == "train" else 9):
            image = random.integers(len(pool))  # a copy has the same label
            name = f"{random.choice(STEMS)}{index}"
            rows.append(Row(split, str(folder), str(classes[image % 3]), name, pool[image]))
    return sorted(rows, key=lambda row: row.path)


def at(root, name):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    return root / name


def by_split(rows):
    return {folder: [row for row in rows if row.folder == folder] for folder in {row.folder for row in rows}}.items()


def members(rows, name):
    return [pair for row in rows for pair in ((f"{name(row)}.png", row.png), (f"{name(row)}.cls", row.label.encode()))]


def table_of(rows, **more):
    return pa.table({"image": [row.png for row in rows], "label": [row.label for row in rows], **more})


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def folders(root, rows):
    for row in rows:
        at(root, row.path).write_bytes(row.png)


def nested_folders(root, rows):
    folders(root / "train_data_v2/images", rows)


def packed_tree(root, rows):
    write_tar(at(root, "all.tar"), members(rows, lambda row: f"data/{row.path[:-4]}"))


def shards(root, rows):
    for folder, own in by_split(rows):
        for shard, start in enumerate(range(0, len(own), 25)):
            write_tar(at(root, f"set-{folder}-{shard:03}.tar"), members(own[start : start + 25], lambda row: row.name))


def shards_with_class_folders(root, rows):
    for folder, own in by_split(rows):
        write_tar(at(root, f"{folder}.tar"), members(own, lambda row: f"{row.label}/{row.name}"))


def hub_parquet(root, rows):
    for folder, own in by_split(rows):
        pq.write_table(table_of(own), at(root, f"default/{folder}/train-00000-of-00001.parquet"))


def parquet_with_a_column(root, rows):
    pq.write_table(table_of(rows, split=[row.folder for row in rows]), at(root, "train_test.parquet"))


def npz(root, rows):
    arrays = {f"{folder}_images": np.stack([row.pixels for row in own]) for folder, own in by_split(rows)}
    arrays |= {f"{folder}_labels": [row.label for row in own] for folder, own in by_split(rows)}
    np.savez(at(root, "all.npz"), **arrays)


def npy(root, rows):
    for folder, own in by_split(rows):
        np.save(at(root, f"{folder}/images.npy"), np.stack([row.pixels for row in own]))
        np.save(at(root, f"{folder}/labels.npy"), [row.label for row in own])


def labels_beside_flat_folders(root, rows):
    for row in rows:
        at(root, f"{row.folder}/{row.name}.png").write_bytes(row.png)
    write_csv(root / "labels.csv", [("image", "label"), *((f"{row.folder}/{row.name}.png", row.label) for row in rows)])


def a_table_for_each_split(root, rows):
    for folder, own in by_split(rows):
        paths = [f"pictures/{row.label}/{row.name}-{len(folder)}{folder[0]}.png" for row in own]
        for path, row in zip(paths, own):
            at(root, path).write_bytes(row.png)
        lines = [json.dumps({"image": path, "label": row.label}, ensure_ascii=False) for path, row in zip(paths, own)]
        (root / f"{folder}.jsonl").write_text("\n".join(lines), encoding="utf-8")


def data_sets(root, rows):
    def items(split):
        return [(row.pixels, row.label) for row in rows if row.split == split] or None

    registry.register("dataset", "rows")(items)
    return {"data.name": "rows", "data.root": None}


LAYOUTS = [
    folders, nested_folders, packed_tree, shards, shards_with_class_folders, hub_parquet, parquet_with_a_column, npz,
    npy, labels_beside_flat_folders, a_table_for_each_split, data_sets,
]  # fmt: skip
MAY_CONFLICT = (shards_with_class_folders, a_table_for_each_split)  # their files' names and their folders both speak


def contents(source, items):
    """Each image with the name of its class, whose spaces a table makes all alike."""
    pixels = source.images.pixels.permute(0, 2, 3, 1).numpy()
    own = pixels[: source.size] if items is source.benchmark.train else pixels[source.size :]
    return [
        (image.tobytes(), source.classes[label].replace(" ", "\xa0"))
        for image, label in zip(own, items.labels, strict=True)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_every_layout_gives_the_same_splits_labels_and_features(seed, monkeypatch, caplog):
    monkeypatch.setattr(registry, "_PARTS", dict(registry._PARTS))
    caplog.set_level(logging.ERROR, "moco")
    random = np.random.default_rng(seed)
    rows, held_out, opened = random_rows(random), ("test", "validation")[seed % 2], {}
    for layout in LAYOUTS:
        root = Path(layout.__name__, random.choice(ROOTS))
        given = {"data.name": "folder", "data.root": root} | (layout(root, rows) or {})
        settings = config(f"data.limit=null data.held_out={held_out}")
        data = settings.data.model_copy(update={key[5:]: value and str(value) for key, value in given.items()})
        try:
            opened[layout] = build_source(settings.model_copy(update={"data": data}), CPU)
        except MocoError as error:
            assert layout in MAY_CONFLICT and "its file's name says" in str(error) and "its folder says" in str(error)

    # What is expected follows from the rows alone.
    def of(split):
        return [(row.pixels.tobytes(), row.label.replace(" ", "\xa0")) for row in rows if row.split == split]

    clean = [sample for sample in of("train") if sample not in of("validation") + of("test")]
    named = of(held_out) or (of("validation") if held_out == "test" else None)
    first = opened[folders]
    encoder = build_encoder(config(), first.inputs, CPU)
    wanted = [encode_items(encoder, items, "backbone") for items in (first.benchmark.train, first.benchmark.held_out)]
    for layout, source in opened.items():
        task = source.benchmark
        trained, scored = contents(source, task.train), contents(source, task.held_out)
        assert (trained, scored) == (clean, named) if named else Counter(trained + scored) == Counter(clean), layout
        assert scored and not {image for image, _ in trained} & {image for image, _ in scored}, layout
        for items, features in zip((task.train, task.held_out), wanted):
            assert torch.equal(encode_items(encoder, items, "backbone"), features), layout
