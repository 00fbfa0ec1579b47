"""Small data for every reader, the same to the byte on any machine. Each case writes `d` and gives its settings."""

import csv
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tifffile

WORDS = ["red", "green", "blue", "cat", "dog", "bird", "sees", "eats", "likes", "the"]
CLASSES = ["bus", "car", "van"]
SIZES = {"train": 60, "val": 9, "test": 12}
IMAGES = "data.name=folder data.root=d eval.metrics=knn"
TEXT = "data.root=d model.backbone={bert}"
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def at(name):
    path = Path("d", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def pixels(number, side=16):
    return np.random.default_rng(number).integers(0, 256, (side, side, 3), dtype=np.uint8)


def ppm(number, side=16):
    return b"P6 %d %d 255\n" % (side, side) + pixels(number, side).tobytes()


def sentence(number):
    return " ".join(WORDS[int(digit)] for digit in f"{number:04}")


def samples(*splits):
    """(split, name, number of the content, class). A test sample is in training too, and two there are copies."""
    for split in splits or ("train", "test"):
        for index in range(SIZES[split]):
            number = 100 * list(SIZES).index(split) + index
            yield split, f"{index:02}", {5: 200, 7: 4}.get(number, number), index % 3


def write_csv(name, header, rows):
    with at(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def write_lines(name, rows):
    at(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_tar(name, members):
    with tarfile.open(at(name), "w") as archive:
        for member, content in members:
            info = tarfile.TarInfo(member)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def write_parquet(name, split):
    _, _, numbers, labels = zip(*samples(split))
    pq.write_table(pa.table({"image": list(map(ppm, numbers)), "label": labels}), at(name))


def write_folder(*splits, side=16):
    for split, name, number, label in samples(*splits):
        at(f"{split}/{CLASSES[label]}/{name}.ppm").write_bytes(ppm(number, side))


@case
def digits():
    return "data.limit=100 data.held_out=validation eval.metrics=knn"


@case
def folder():
    write_folder("train", "val", "test", side=64)
    return f"{IMAGES} data.size=16 data.limit=40"


@case
def streamed_folder():
    write_folder()
    return f"{IMAGES} data.stream=true data.held_out=validation"


@case
def deep_folder():
    for split, name, number, label in samples():
        tifffile.imwrite(at(f"{split}/{label}/{name}.tif"), 9 * pixels(number)[..., 0].astype("u2"), software="")
    return f"{IMAGES} data.stream=true"


@case
def skipped_files():
    write_folder()
    for name in ("train/bus/00.ppm", "test/car/01.ppm"):
        at(name).write_bytes(name.encode())
    return f"{IMAGES} data.bad_files=skip data.held_out=validation"


@case
def shards():
    for split in SIZES:
        files = [((f"{name}.ppm", ppm(n, 64)), (f"{name}.cls", b"%d" % label)) for _, name, n, label in samples(split)]
        write_tar(f"{split}-000.tar", [member for pair in files for member in pair])
    return f"{IMAGES} data.size=16"


@case
def parquet():
    for split in ("train", "test"):
        write_parquet(f"data/{split}-00000-of-00001.parquet", split)
    return f"{IMAGES} data.held_out=validation data.stream=true"


@case
def npz():
    arrays = {}
    for split in SIZES:
        _, _, numbers, arrays[f"{split}_labels"] = zip(*samples(split))
        arrays[f"{split}_images"] = np.stack(list(map(pixels, numbers)))
    np.savez(at("all.npz"), **arrays)
    return IMAGES


@case
def npy():
    for split in ("train", "test"):
        _, _, numbers, labels = zip(*samples(split))
        np.save(at(f"{split}/images.npy"), np.stack([pixels(number)[..., 0] for number in numbers]))
        np.save(at(f"{split}/labels.npy"), labels)
    return IMAGES


@case
def paths():
    rows = [(f"all/{split}{name}.ppm", CLASSES[label], split) for split, name, _, label in samples()]
    for (path, _, _), (_, _, number, _) in zip(rows, samples()):
        at(path).write_bytes(ppm(number, 64))
    write_csv("list.csv", ("image", "label", "split"), rows)
    return f"{IMAGES} data.size=16"


def items(split):
    return [(pixels(number), label) for _, _, number, label in samples(split)] if split in ("train", "test") else None


@case
def dataset():
    import moco

    moco.register("dataset", "cases")(items)
    return "data.name=cases data.held_out=validation eval.metrics=knn"


def write_pairs(**more):
    for split in ("train", "test"):
        rows = [
            {"text": sentence(number), "second": sentence(1000 + number)}
            | {name: cell(number) for name, cell in more.items()}
            for _, _, number, _ in samples(split)
        ]
        write_lines(f"{split}.jsonl", rows)


@case
def sentences():
    write_pairs(score=lambda number: number % 6)
    return f"recipe=simcse {TEXT} eval.metrics=spearman data.limit=40"


@case
def pairs():
    write_pairs(score=lambda number: 3 + number % 3, negative=lambda number: sentence(2000 + number))
    return f"recipe=sbert {TEXT} eval.metrics=spearman data.held_out=validation"


@case
def questions():
    write_pairs(negative=lambda number: sentence(2000 + number) * (number % 2))
    Path("corpus.txt").write_text("\n".join(map(sentence, range(3000, 3020))))
    return f"recipe=retrieval {TEXT} eval.metrics=recall_at_10 data.corpus=corpus.txt negatives.min_effect=0"


@case
def relations():
    rows = [
        (f"{sentence(number)} big small", "big", "small", 9 + label, split) for split, _, number, label in samples()
    ]
    write_csv("all.csv", ("text", "head", "tail", "label", "split"), rows[::-1])
    write_csv("labels.csv", ("label", "description"), [(9 + label, sentence(label)) for label in range(3)])
    return f"recipe=fewrel_supcon {TEXT} eval.metrics=prototype data.held_out=validation"


@case
def captions():
    rows = [(f"{split}{name}.ppm", sentence(number), split) for split, name, number, _ in samples()]
    for (path, _, _), (_, _, number, _) in zip(rows, samples()):
        at(path).write_bytes(ppm(number, 64))
    write_csv("captions.csv", ("image", "caption", "split"), rows)
    towers = "model.backbone=convnet16 model.pretrained=false model.text_backbone={bert}"
    return f"recipe=clip data.root=d {towers} data.size=16 eval.metrics=recall_at_10"


@case
def series():
    for _, name, number, label in samples("train"):
        write_csv(f"{CLASSES[label]}/{name}.csv", ("c3", "c4"), pixels(number).reshape(-1, 2)[:70].tolist())
    return "recipe=eeg data.root=d data.window=32 data.held_out=validation eval.metrics=knn"


@case
def interactions():
    rows = [(index % 7, pixels(index)[0, 0, 0] % 40, 2 + index % 4, index * 37 % 211) for index in range(200)]
    write_csv("ratings.csv", ("userId", "movieId", "rating", "timestamp"), rows)
    return "recipe=movielens data.root=d data.min_score=3 data.limit=100 eval.metrics=recall_at_10"


# Format 2 divided these in another way than today's rules do.


@case
def class_named_train():
    members = []
    for split, name, number, label in samples():
        key = f"{split}/{('bus', 'car', 'train')[label]}/{name}"
        members += [(f"{key}.ppm", ppm(number)), (f"{key}.cls", b"%d" % label)]
    write_tar("all.tar", members)
    return IMAGES


@case
def hub_names():
    for split in ("train", "test"):
        write_parquet(f"{split}/train-00000-of-00001.parquet", split)
    return IMAGES


@case
def labels_beside_folders():
    for split, name, number, _ in samples():
        at(f"{split}/{name}.ppm").write_bytes(ppm(number))
    write_csv("labels.csv", ("image", "label"), [(f"{split}/{name}.ppm", label) for split, name, _, label in samples()])
    return IMAGES


@case
def nested_splits():
    for split, name, number, label in samples():
        at(f"set/{split}/{CLASSES[label]}/{name}.ppm").write_bytes(ppm(number))
    return IMAGES


@case
def flat_test_folder():
    write_folder("train", "val")
    for _, name, number, _ in samples("test"):
        at(f"test/{name}.ppm").write_bytes(ppm(number))
    return IMAGES


@case
def test_passages_as_negatives():
    write_pairs(negative=lambda number: sentence(1201 + number % 10))
    return f"recipe=retrieval {TEXT} eval.metrics=recall_at_10"


@case
def judged():
    write_pairs(score=lambda number: int(number % 3 != 2))
    return f"recipe=retrieval {TEXT} eval.metrics=recall_at_10 data.min_score=1 data.held_out=validation"


@case
def limited_pairs():
    write_pairs(score=lambda number: 3 + number % 3)
    return f"recipe=sbert {TEXT} eval.metrics=spearman data.limit=30"
