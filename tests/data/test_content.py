"""A sample is its content: for splits, and for what a source tells the losses."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from moco.data.draws import hashed
from moco.data.readers import files
from moco.data.source import Classification, Similarity
from moco.errors import MocoError
from moco.runs.opening import build_source
from tests.fixtures import WORDS, recipe_words, write_csv
from tests.helpers import CPU, config, image_folder, write_idx

SPLITS = ("train", "val", "test")
PLAIN = "data.limit=null augment.mask=0 augment.shift=0 augment.noise=0"


def source(*layers):
    return build_source(config(PLAIN, *layers), CPU)


def sentence(number):
    return " ".join(WORDS[int(digit)] for digit in f"{number:04}")


def picture(number):
    return np.random.default_rng(number).integers(0, 256, (28, 28), dtype=np.uint8)


def save_picture(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture(number)).save(path)


def wave(number):
    return np.random.default_rng(number).normal(size=(32, 2)).round(3)


# Each writes data in which `draw()` picks contents, so that some recur within splits and across them.


def public_images(draw, sizes, data):
    for split, count in (("train", sizes["train"]), ("t10k", 20)):
        pixels, labels = np.stack([picture(draw()) for _ in range(count)]), np.arange(count, dtype=np.uint8) % 2
        write_idx(Path("d"), split, pixels, labels)
    return "data.name=fashion-mnist"


def folder(draw, sizes, data):
    for split, count in sizes.items():
        for index in range(count):
            save_picture(Path(f"d/{split}/{index % 2}/{index}.png"), draw())
    return "data.name=folder"


def scored_pairs(draw, sizes):
    for split, count in sizes.items():
        rows = [(sentence(draw(4)), sentence(draw(4)), sentence(draw(4)), 4 + index % 2) for index in range(count)]
        write_csv(Path(f"d/{split}.csv"), [("text", "second", "negative", "score"), *rows])


def sentences(draw, sizes, data):
    scored_pairs(draw, sizes)
    return recipe_words("simcse", data)


def pairs(draw, sizes, data):
    scored_pairs(draw, sizes)
    return recipe_words("sbert", data)


def relations(draw, sizes, data):
    rows = [
        (f"{sentence(draw())} big small", "big", "small", index % 2, split)
        for split, count in sizes.items()
        for index in range(count)
    ]
    write_csv(Path("d/all.csv"), [("text", "head", "tail", "label", "split"), *rows])
    return recipe_words("fewrel_supcon", data)


def captions(draw, sizes, data):
    rows = [(f"{split}{index}.png", sentence(draw(2)), split) for split in sizes for index in range(sizes[split])]
    for name, _, _ in rows:
        save_picture(Path("d", name), draw(2))
    write_csv(Path("d/all.csv"), [("image", "caption", "split"), *rows])
    return recipe_words("clip", data)


def series(draw, sizes, data):
    for split, count in sizes.items():
        for index in range(count):
            path = Path("d", split * (len(sizes) > 1), "ab"[index % 2], f"{index}.csv")
            write_csv(path, np.concatenate([wave(draw(2)), wave(draw(2))]).tolist())
    return recipe_words("eeg", data)


def interactions(draw, sizes, data):
    rows = [(index % 4, draw() % 40, index) for index in range(sum(sizes.values()))]
    write_csv(Path("d/ratings.csv"), [("userId", "movieId", "timestamp"), *rows])
    return recipe_words("movielens", data)


def as_bytes(tensor):
    """What the encoder is given, without padding."""
    return [row.numpy().tobytes().rstrip(b"\0") for row in tensor]


def everything(items):
    return as_bytes(items.read(np.arange(items.count)))


def trained_and_scored(found):
    """The inputs of each view in training, and all that is scored."""
    task, ids = found.benchmark, np.arange(found.size)
    if isinstance(task, Classification):
        return [everything(task.train)], everything(task.held_out)
    views = found.views(ids, dict.fromkeys(range(found.view_count), hashed(ids)))
    if isinstance(task, Similarity):
        return list(map(as_bytes, views[: 1 if found.needs_dropout else None])), everything(task.first) + everything(
            task.second
        )
    if task.both_ways:
        images = as_bytes(found._images.plain(found._rows))
        return [images, as_bytes(views[1])], everything(task.queries) + everything(task.candidates)
    return [list(zip(views[0].tolist(), views[1].tolist()))], list(map(tuple, task.relevant.tolist()))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("write", [public_images, folder, sentences, pairs, relations, captions, series, interactions])
def test_no_content_is_both_trained_on_and_scored(write, seed, data):
    random = np.random.default_rng(seed)
    pool, splits = random.integers(80, 200), [SPLITS, SPLITS[::2], SPLITS[:1]][seed % 3]
    sizes = {split: int(random.integers(50, 70) if split == "train" else random.integers(10, 20)) for split in splits}
    Path("d").mkdir()
    words = write(lambda each=1: int(random.integers(pool * each)), sizes, data)
    seen, checked = {}, 0
    for split in ("validation", "test"):
        found = source(words, f"data.root=d data.held_out={split} data.limit={'null' if seed < 3 else 25}")
        if found.benchmark is None:
            continue
        views, scored = trained_and_scored(found)
        trained = [sample for view in views for sample in view]
        assert trained and scored and not set(trained) & set(scored) and found.splits.split == split
        seen[split], checked = (trained, scored), checked + 1
        if write is not interactions:
            numbers = np.arange(len(trained)) if found.content is None else found.content.T.ravel()
            assert len(set(zip(trained, numbers))) == len(set(trained)) == len(set(numbers))
            assert found.content is None or len(set(trained)) < len(trained) == len(numbers)
    assert checked >= 1 + (len(splits) > 1)
    if checked == 2 and write is not series:  # whose windows are standardised on the training split
        assert not set(seen["validation"][0]) & set(seen["test"][1])  # a tuned run can go on to the test split


def test_equal_texts_have_one_number_on_either_side_of_a_pair(data):
    rows = [("red", "cat", "dog"), ("green", "cat", "red"), ("dog", "bird", "blue")]
    write_csv(Path("t.csv"), [("text", "second", "negative"), *rows])
    numbers = source(recipe_words("sbert", data), "data.root=t.csv").content
    texts = np.ravel(rows)
    assert numbers.shape == (3, 3) and numbers.dtype == np.int64 and numbers.min() == 0
    assert np.array_equal(numbers.ravel()[:, None] == numbers.ravel(), texts[:, None] == texts)


def test_users_and_items_are_numbered_apart_and_a_drawn_item_equals_nothing(data):
    found = source(recipe_words("movielens", data))
    ids = np.arange(found.size)
    users, items, drawn = found.content.T
    for numbers, view in zip((users, items), found.views(ids, dict.fromkeys(range(2), hashed(ids)))):
        assert np.array_equal(numbers[:, None] == numbers, view[:, None] == view)
    assert users.max() < items.min() and items.max() < drawn.min() and len(set(drawn)) == found.size


def test_validation_takes_whole_images_with_all_their_captions(data):
    for index in range(40):
        save_picture(Path(f"d/{index}.png"), index)
    write_csv(Path("d/t.csv"), [("image", "caption"), *((f"{i % 40}.png", sentence(i)) for i in range(200))])
    found = source(recipe_words("clip", data), "data.root=d data.held_out=validation")
    assert (found.size, found.benchmark.queries.count, found.benchmark.candidates.count) == (180, 4, 20)


def test_held_out_sentences_are_left_out_and_counted_and_their_partners_stay(data, caplog):
    write_csv(Path("d/train.csv"), [(sentence(i), sentence(i + 10), 4) for i in range(10)])
    write_csv(Path("d/test.csv"), [(sentence(0), sentence(50), 1), (sentence(51), sentence(12), 2)])
    write_csv(Path("d/dev.csv"), [(sentence(5), sentence(52), 1)])
    assert source(recipe_words("simcse", data), "data.root=d").size == 17
    assert "Left out 3 of 20 training sentences" in caplog.text
    assert source(recipe_words("sbert", data), "data.root=d").size == 7
    assert "Left out 3 of 10 training samples" in caplog.text and "train.csv line 1, train.csv line 3" in caplog.text


def test_a_column_that_is_meant_to_recur_must_be_named(data):
    rows = [(sentence(i), WORDS[i % 2], "train" if i < 20 else "test") for i in range(24)]
    write_csv(Path("t.csv"), [("text", "second", "split"), *rows, (sentence(0), WORDS[0], "test")])
    words = (recipe_words("sbert", data), "data.root=t.csv")
    with pytest.raises(MocoError, match=r"All training samples share content .* data\.shared_columns"):
        source(*words)
    found = source(*words, "data.shared_columns=second")
    assert found.size == 19 and len(set(found.content[:, 1])) == 2
    for columns, message in (("caption", "not by caption"), ("text,second,negative", "must leave a column")):
        with pytest.raises(MocoError, match=message):
            source(*words, f"data.shared_columns={columns}")


def test_rows_that_one_common_text_links_stay_in_training(data):
    write_csv(Path("t.csv"), [(sentence(i), sentence(100 + i * (i >= 60)), 4) for i in range(100)])
    found = source(recipe_words("sbert", data), "data.root=t.csv data.held_out=validation")
    assert (found.size, found.benchmark.first.count) == (96, 4)


def test_flat_stretches_do_not_link_recordings(data):
    for index in range(20):
        write_csv(Path(f"d/{index % 2}/{index}.csv"), np.concatenate([np.zeros((32, 2)), wave(index)]).tolist())
    found = source(recipe_words("eeg", data), "data.root=d")
    assert (found.size, found.benchmark.held_out.count, len(set(found.content[:, 0]))) == (32, 8, 17)


def test_a_file_is_read_once_and_again_only_after_it_is_touched(monkeypatch):
    monkeypatch.setattr(files, "_SETTLED", -1)
    describe, read = files.describe, []
    monkeypatch.setattr(files, "describe", lambda content: read.append(content) or describe(content))
    for name in "abc":
        Path(name).write_text(name)
    keys = files.index_files("", ["a", "b"])["key"].to_pylist()
    assert files.index_files("", ["a", "b"])["key"].to_pylist() == keys and read == [b"a", b"b"]
    Path("b").write_text("a")
    os.utime("b", (0, 0))  # the clock may not have ticked
    found = files.index_files("", ["a", "c", "b"])["key"].to_pylist()
    assert found[0] == found[2] == keys[0] != found[1] and read == [b"a", b"b", b"c", b"a"]


def test_a_test_folder_that_is_a_copy_of_the_training_folder_is_refused():
    shutil.copytree(image_folder(Path("d"), ["train"]) / "train", "d/test")
    with pytest.raises(MocoError, match=r"All training samples share content .* train/blue/0\.png"):
        source("data.name=folder data.root=d")
