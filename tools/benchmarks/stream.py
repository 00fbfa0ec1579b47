"""Views of streamed photographs from each place that they may be kept in, and opening large data."""

import io
import json
import logging
import os
import shutil
import tarfile
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from moco.data.draws import hashed, subset
from moco.data.sources.tokens import load_tokenizer
from moco.errors import MocoError
from moco.runs.opening import build_source
from tools.benchmarks import baselines, ours
from tools.benchmarks.commands import text
from tools.benchmarks.race import Pace, race

Lines = Iterator[tuple[str, str]]
_CPU = torch.device("cpu")
_BATCH, _PHOTOGRAPHS, _MANY = 16, 1024, 1_000_000


def made_up(folder: Path, count: int, size: tuple[int, int]) -> Path:
    """JPEGs that compress about as photographs do: smooth shapes with grain."""
    random = np.random.default_rng(0)
    (folder / "train/all").mkdir(parents=True, exist_ok=True)
    for index in range(count):
        coarse = Image.fromarray(random.integers(20, 235, (size[1] // 16, size[0] // 16, 3), dtype=np.uint8))
        grain = random.integers(0, 12, (size[1], size[0], 1), dtype=np.uint8)
        pixels = np.asarray(coarse.resize(size, Image.Resampling.BICUBIC)).clip(0, 243) + grain
        Image.fromarray(pixels).save(folder / f"train/all/{index}.jpg", quality=90)
    return folder


def _copied(root: Path, folder: Path) -> Path:
    paths = sorted(path for path in root.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if len(paths) < _BATCH:
        raise MocoError(f"--root: {root} has {len(paths)} JPEG files, and stream needs {_BATCH}.")
    (folder / "train/all").mkdir(parents=True)
    for row in subset(len(paths), _PHOTOGRAPHS):
        shutil.copyfile(paths[row], folder / f"train/all/{row}.jpg")
    return folder


def _shard(path: Path, images: Iterable[bytes], ending: str) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for number, content in enumerate(images):
            member = tarfile.TarInfo(f"{number}.{ending}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def _views(folder: Path, pace: Pace) -> Lines:
    paths = sorted(folder.glob("train/all/*"))
    contents, shard, table = [path.read_bytes() for path in paths], *map(folder.with_suffix, (".tar", ".parquet"))
    _shard(shard, contents, "jpg")
    pq.write_table(pa.table({"image": contents}), table)
    words = ["recipe=imagenet_v2", f"train.batch_size={_BATCH}", f"model.bn_group={_BATCH}", "data.workers=1"]
    places = {"files": folder, "the cache": folder, "a shard": shard, "Parquet": table}
    contenders = {
        name: partial(
            ours.views, [*words, f"data.root={root}", f"data.cache={'disk' if name == 'the cache' else 'none'}"], _CPU
        )
        for name, root in places.items()
    }
    contenders["theirs"] = partial(baselines.views, str(folder / "train"), _BATCH)
    laps = race(contenders, Pace(_CPU, pace.rounds, pace.seconds), one_core=True)
    sides = np.mean([sorted(Image.open(io.BytesIO(content)).size) for content in contents], 0)
    work, theirs = f"Two 224-pixel views of {sides[1]:.0f}×{sides[0]:.0f} JPEGs, one core", laps.pop("theirs")
    yield f"{work}, {baselines.NAME}", f"{theirs.rate:.0f} images/s"
    for name, lap in laps.items():
        yield f"The same from {name}", f"{lap.rate:.0f} images/s, {lap.over(theirs)}"


def stream(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    """On a fixed draw of the JPEGs under `--root`, or else on made-up ones."""
    roots = [Path(word.partition("=")[2]) for word in extra if word.startswith("data.root=")]
    folders = [_copied(root, scratch / "photos") for root in roots] or [
        made_up(scratch / f"photos{size[0]}", count, size) for size, count in (((2000, 1500), 16), ((500, 375), 128))
    ]
    with patch.dict(os.environ, XDG_CACHE_HOME=str(scratch)):
        for folder in folders:
            yield from _views(folder, pace)


def _memory_mb(name: str) -> float:
    """By Linux's count, whose peak starts anew in each process."""
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) / 1000


def _opening(root: Path, words: Sequence[str] = ("recipe=folder", "data.stream=true")) -> tuple[float, float]:
    """CPU seconds until a batch is made, and the MB that this adds at the peak."""
    logging.disable()
    config, ids = ours.settings([*words, f"data.root={root}"], _CPU), np.arange(_BATCH)
    config.data_part.load()
    if config.data_part.traits.input == "text":
        load_tokenizer(config.model.backbone)  # which imports transformers
    memory, began = _memory_mb("VmRSS"), time.process_time()
    source = build_source(config, _CPU)
    source.expect(source.size)
    source.views(ids, dict.fromkeys(range(source.view_count), hashed(ids)))
    return time.process_time() - began, _memory_mb("VmHWM") - memory


def opening(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    pixels = np.random.default_rng(0).integers(0, 256, (_MANY, 8, 8), dtype=np.uint8)
    contents = [b"P5 8 8 255\n" + image.tobytes() for image in pixels]
    (scratch / "shards").mkdir()
    for start in range(0, _MANY, 10_000):
        _shard(scratch / f"shards/{start}.tar", contents[start : start + 10_000], "pgm")
        (folder := scratch / f"files/train/{start}").mkdir(parents=True)
        for number in range(start, start + 10_000):
            (folder / f"{number}.pgm").write_bytes(contents[number])
    pq.write_table(pa.table({"image": contents}), scratch / "many.parquet")
    np.save(scratch / "many.npy", pixels)
    with (
        patch.dict(os.environ, XDG_CACHE_HOME=str(scratch)),
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        places = {"loose files": "files", "100 shards": "shards", "Parquet": "many.parquet", "an array": "many.npy"}
        for name, root in places.items():
            (first, _), (again, memory) = pool.map(_opening, [scratch / root] * 2)
            yield f"Opening {_MANY:,} tiny images in {name}", f"{first:.1f} s, then {again:.1f} s and {memory:.0f} MB"


def _write_pairs(path: Path, words: int) -> int:
    """A gigabyte of distinct questions, with passages of so many words. Returns the number of rows."""
    random, rows = np.random.default_rng(0), 0
    stock = " ".join(text.sentences(5000, random)).split()
    with path.open("w") as file:
        file.write("text,second\n" if path.suffix == ".csv" else "")
        while file.tell() < 1e9:
            for start in random.integers(len(stock) - words - 8, size=10_000).tolist():
                question, passage = (
                    f"{rows} {' '.join(stock[start : start + 8])}",
                    " ".join(stock[start : start + words]),
                )
                pair = {"text": question, "second": f"{passage}, {rows}"}
                file.write('{text},"{second}"\n'.format(**pair) if path.suffix == ".csv" else json.dumps(pair) + "\n")
                rows += 1
    return rows


def tables(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    text.make_model(scratch / "model")
    words = ["recipe=retrieval", f"model.backbone={scratch / 'model'}"]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, length in (("long.csv", 80), ("long.jsonl", 80), ("short.csv", 16)):
            rows = _write_pairs(path := scratch / name, length)
            seconds, memory = pool.submit(_opening, path, words).result()
            work = f"Opening 1 GB of {path.suffix[1:].upper()} with {rows:,} pairs"
            yield work, f"{seconds:.0f} s and {memory:,.0f} MB, {1e6 * memory / path.stat().st_size:.2f}× the file"
            path.unlink()
