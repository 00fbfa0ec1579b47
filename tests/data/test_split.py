"""How the evidence of a split is weighed, and what can be scored."""

import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image

import moco
from moco.commands.main import main
from moco.errors import MocoError
from moco.runs.opening import build_source
from moco.runs.record import data_fingerprint
from moco.studies.evaluate import evaluate
from tests.data.cases import CASES, at, pixels, ppm, sentence, write_csv, write_lines, write_parquet, write_tar
from tests.fixtures import recipe_words
from tests.helpers import CPU, config, image_folder, refused, run, words

FOLDER = "data.name=folder data.root=d data.limit=null"
KNN = "eval.metrics=knn eval.during=0 eval.knn_k=3 train.steps=1 train.batch_size=8 out=run"


def source(text=""):
    return build_source(config(FOLDER, text), CPU)


def sizes(text=""):
    splits = source(text).splits
    return len(splits.train), len(splits.validation), len(splits.test)


def write_files(*names):
    for number, name in enumerate(names):
        at(name).write_bytes(ppm(number))


def test_the_last_classes_are_held_out_only_where_no_split_is_named():
    write_files(*(f"{name}/{number}.ppm" for name in "abcdefghi" for number in range(3)))
    halves = source("data.test_classes=0.5").splits
    assert sizes() == (27, 0, 0) and halves.unseen
    assert {halves.table.classes[label] for label in halves.table.labels[halves.test]} == set("fghi")
    assert sizes("data.test_classes=0.5 data.held_out=validation") == (9, 6, 12)
    with pytest.raises(MocoError, match="has 9 in all"):
        source("data.test_classes=0.2")
    shutil.rmtree("d")
    write_files(
        *(f"{split}/{name}/{number}.ppm" for split in ("train", "test") for name in "abcd" for number in (0, 1))
    )
    assert sizes("data.test_classes=0.5") == (8, 0, 8)


@pytest.mark.parametrize("name", ["class_named_train", "hub_names", "labels_beside_folders", "nested_splits"])
def test_the_outermost_folder_decides(name):
    CASES[name]()
    assert sizes() == (59, 0, 12) and source().benchmark.held_out.count == 12  # one training image is a test image


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("train test/train", (1, 0, 1)),
        ("train/test test", (1, 0, 1)),
        ("seg_train seg_test seg_pred", (1, 0, 1)),
        ("train2017 val2017", (1, 1, 0)),
        ("train train_extra test", (1, 0, 1)),
        ("train_data/train train_data/test", (1, 0, 1)),
        ("bullet_train test_tube cat dog hen", (5, 0, 0)),
        ("TrainSet TestSet", (1, 0, 1)),
        ("trainset testset", (1, 0, 1)),
        ("box_train box_test query gt_box gt_query", (1, 0, 1)),
        ("train holdout", (1, 0, 0)),
        ("images test_images", "no train split"),
        ("bus car train van tram", "may be one class"),
        ("a/train a/test b/train b/test", "a/t.* and b/t.* both look like"),
        ("train val dev", "dev and val both look like the validation split"),
    ],
)
def test_the_names_of_folders(folders, expected):
    write_files(*(f"{folder}/0.ppm" for folder in folders.split()))
    if isinstance(expected, str):
        with pytest.raises(MocoError, match=expected):
            source()
    else:
        assert sizes() == expected


def test_loose_files_may_carry_their_split_in_their_names():
    write_files("a/train_1.ppm", "b/train_2.ppm", "a/test_3.ppm", "b/test_4.ppm", "b/other.ppm")
    assert sizes() == (2, 0, 2) and source().classes == ["a", "b"]
    shutil.rmtree("d")
    write_files("train_1.ppm", "test_1.ppm", "cat_1.ppm", "dog_1.ppm")
    assert sizes() == (4, 0, 0)


def test_a_doubled_folder_keeps_its_classes():
    write_files(*(f"seg_{split}/seg_{split}/{label}/0.ppm" for split in ("train", "test") for label in "ab"))
    assert source().benchmark.classes == ["a", "b"]


@pytest.mark.parametrize("names", ["unknown/0 unknown/1", "test/0 test/1", "c/0 d/0"])
def test_test_folders_that_tell_nothing_give_way_to_validation(names):
    write_files("train/a/0.ppm", "train/b/0.ppm", "val/a/0.ppm", *(f"test/{name}.ppm" for name in names.split()))
    assert source().splits.split == "validation" and sizes() == (2, 1, 2)


def test_tables_of_splits_that_cannot_be_matched_to_the_images_are_not_passed_over():
    write_files("a/0.ppm", "b/1.ppm")
    for split, path in (("train", "a/0.ppm"), ("test", "b/1.ppm")):
        write_csv(f"{split}.csv", ("Filename",), [(path,)])
    with pytest.raises(MocoError, match=r"test\.csv looks like a held-out split.*columns\.image"):
        source()
    assert (sizes("columns.image=filename"), sizes("data.suffixes=ppm")) == ((1, 0, 1), (2, 0, 0))


@pytest.mark.parametrize(("labels", "classes"), [("1 2 NA", ["1", "2"]), ("EU AS NA", ["AS", "EU", "NA"])])
def test_na_among_numbers_is_no_label(labels, classes):
    write_files("0.ppm", "1.ppm", "2.ppm")
    write_csv("list.csv", ("image", "label"), [(f"{row}.ppm", label) for row, label in enumerate(labels.split())])
    assert source().classes == classes


def test_choices_keep_the_split_that_their_table_gives():
    rows = [(user, item, item, "test" if item < 2 else "train") for user in range(3) for item in range(12)]
    write_csv("ratings.csv", ("userId", "movieId", "timestamp", "split"), rows)
    for split, size, items in (("test", 30, {"0", "1"}), ("validation", 27, {"11"})):
        found = build_source(config(f"recipe=movielens data.root=d data.held_out={split}"), CPU)
        assert found.size == size and {found.inputs[1].names[item] for item in found.benchmark.relevant[:, 1]} == items


def test_single_secret_scores_are_not_scored(data):
    for start, split in enumerate(("train", "test")):
        numbers = range(100 * start, 100 * start + 12)
        write_lines(f"{split}.jsonl", [{"text": sentence(n), "second": "a", "score": n % 6 - 1} for n in numbers])
    task = build_source(config(recipe_words("simcse", data), "data.root=d"), CPU).benchmark
    assert sorted(task.scores) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


def test_a_split_may_link_to_folders_that_lie_beside_it():
    write_files("all/a/0.ppm", "all/b/0.ppm", "test/a/0.ppm", "test/b/0.ppm")
    Path("d/train").mkdir()
    for name in "ab":
        Path("d/train", name).symlink_to(Path("d/all", name).absolute())
    Path("d/train/a/loop").symlink_to(Path("d").absolute())
    assert sizes() == (2, 0, 2)


def test_conflicts_are_refused_until_the_user_says_which_is_right():
    write_files("train/0.ppm", "train/1.ppm", "test/2.ppm", "test/3.ppm")
    rows = [("train/0.ppm", "train"), ("train/1.ppm", "val"), ("test/2.ppm", "test"), ("test/3.ppm", "test")]
    write_csv("list.csv", ("image", "split"), rows)
    assert sizes() == (1, 1, 2)  # a column may hold out more than the folders do
    write_csv("list.csv", ("image", "split"), [*rows[:3], ("test/3.ppm", "train")])
    with pytest.raises(MocoError, match=r"list\.csv line 5: its split column says train, but its folder says test"):
        source()
    assert (sizes("data.split_by=column"), sizes("data.split_by=name")) == ((2, 1, 1), (2, 0, 2))


def test_a_name_with_two_splits_or_against_its_array_is_refused():
    write_tar("train_test.tar", [("0.ppm", ppm(0))])
    with pytest.raises(MocoError, match="its file's name names several splits"):
        source()
    shutil.rmtree("d")
    np.savez(at("test.npz"), train_images=np.zeros((2, 8, 8), np.uint8))
    with pytest.raises(MocoError, match="its array's name says train, but its file's name says test"):
        source()


def test_two_configurations_of_a_hub_set_are_not_pooled_unasked():
    for name in ("big", "small"):
        for split in ("train", "test"):
            write_parquet(f"{name}/{split}-00000-of-00001-9564e8b05b4757ab.parquet", split)
    with pytest.raises(MocoError, match=r"big/\S+ and small/\S+ both look like.*data\.files"):
        source()
    assert (sizes("data.files=small"), sizes("data.files=*")) == ((59, 0, 12), (118, 0, 24))
    with pytest.raises(MocoError, match="names no file"):
        source("data.files=huge/*")


def test_masks_are_not_taken_for_images():
    for kind in ("images", "masks"):
        np.save(at(f"{kind}.npy"), np.random.default_rng(len(kind)).integers(0, 256, (4, 8, 8), np.uint8))
    with pytest.raises(MocoError, match=r"images\.npy and masks\.npy.*data\.files"):
        source()
    assert source("data.files=images.npy").size == 4
    for names, images in ((("0.ppm", "0_mask.ppm"), "?.ppm"), (("images/0.ppm", "masks/0.ppm"), "images")):
        shutil.rmtree("d")
        write_files(*names)
        with pytest.raises(MocoError, match="look like masks"):
            source()
        assert source(f"data.files={images}").size == 1


def test_a_stray_table_is_not_the_training_set():
    write_files(*(f"{index}.ppm" for index in range(6)))
    write_csv("favourites.csv", ("image", "stars"), [("1.ppm", 5)])
    with pytest.raises(MocoError, match=r"favourites\.csv in \S+ leaves out 5 of its 6 images"):
        source()
    assert (source("data.suffixes=ppm").size, source("data.suffixes=csv").size) == (6, 1)


def test_a_flat_test_folder_is_not_scored_and_its_content_is_not_trained_on():
    CASES["flat_test_folder"]()
    assert sizes() == (59, 9, 12) and source().splits.split == "validation"


def test_a_kept_checkpoint_knows_what_its_warm_start_trained_on(capsys):
    image_folder(Path("d"))
    run(FOLDER, "train.steps=1 out=parent")
    run(FOLDER, "train.steps=1 model.weights=parent data.held_out=validation out=child")
    shutil.copy("child/checkpoint.pt", "child/best.pt")
    assert "was trained on 6 of the 6" in refused(capsys, "eval", "child/best.pt")


@pytest.mark.parametrize("ending", ["tif", "bmp", "npy"])
def test_any_edit_of_a_large_file_is_seen(ending, capsys):
    save = {"tif": tifffile.imwrite, "npy": np.save}.get(ending, lambda path, image: Image.fromarray(image).save(path))
    images, layers = [pixels(number, 96) for number in range(8)], (FOLDER, f"data.suffixes={ending} data.size=8", KNN)
    for number, image in enumerate(images):
        save(at(f"{number}.{ending}"), image)
    run(*layers)
    images[3][20, 5] ^= 1
    save(at(f"3.{ending}"), images[3])
    assert f"1 altered (3.{ending})" in refused(capsys, "train", *words(*layers))


def test_sparse_sets_have_different_fingerprints():
    found = set()
    for row in (20, 21):
        image = np.zeros((96, 96, 3), np.uint8)
        image[row, 5] = 255
        Image.fromarray(image).save(at("0.bmp"))
        found.add(data_fingerprint(source()))
    assert len(found) == 2


@pytest.mark.parametrize("name", ["npy", "parquet", "shards", "streamed_folder", "npz"])
def test_a_running_job_outlives_a_chmod_and_never_reads_what_was_rewritten(name):
    CASES[name]()
    images, first = source("data.stream=true").images, np.arange(1)
    before, paths = images.plain(first), [path for path in Path("d").rglob("*") if path.is_file()]
    for path in paths:
        path.chmod(0o600)
        os.utime(path, (0, 0))
    source("data.stream=true")  # another job, which indexes the files again
    assert images.plain(first).equal(before)
    for path in paths:
        content = path.read_bytes()
        path.write_bytes(content[:128] + bytes(len(content) - 128))
    if name in ("parquet", "npz"):  # they are read from a copy
        assert images.plain(first).equal(before)
    else:
        with pytest.raises(MocoError, match="has changed"):
            images.plain(first)


def write_classes(**counts):
    """Each split has so many classes of its own, which differ in colour."""
    random = np.random.default_rng(0)
    for split, count in counts.items():
        for label in range(count):
            colour = random.integers(0, 200, 3)
            for index in range(4):
                image = (colour + random.integers(0, 8, (16, 16, 3))).astype(np.uint8)
                Image.fromarray(image).save(at(f"{split}/{split[:2]}{label}/{index}.png"))


def test_unseen_classes_are_scored_by_retrieval_and_clustering(caplog, capsys):
    caplog.set_level(logging.INFO, "moco")
    write_classes(train=20, test=3)
    summary = run(FOLDER, KNN)
    assert (summary["recall_at_1"], summary["nmi"]) == (100, 100) and "knn" not in summary
    assert "no classifier could predict them" in caplog.text
    assert {"map_at_r", "uniformity"} <= evaluate(Path("run"), {}).keys() - {"knn", "linear"}
    assert main(["report", "run"]) == 0 and "held-out samples. ✓" in Path("run/report.html").read_text()
    task = source("data.held_out=validation").benchmark
    assert task.unseen and (task.train.count, task.held_out.count) == (72, 8)
    assert not set(task.train.labels) & set(task.held_out.labels)


def test_unseen_classes_from_python_have_no_knn():
    sets = [[(pixels(n), start + n % 2) for n in range(start, start + 8)] for start in (0, 100)]
    settings = {"train.steps": 1, "train.batch_size": 8, "model.bn_group": 8, "queue.size": 8, "eval.during": 0}
    summary = moco.train("digits", settings, dataset=sets[0], held_out=sets[1]).summary
    assert "knn" not in summary and summary["recall_at_10"] == 100


@pytest.mark.parametrize("renamed", [{"red": "rde"}, {name: name.title() for name in ("red", "green", "blue")}])
def test_classes_that_nearly_match_are_a_typing_error(renamed):
    image_folder(Path("d"), each=2)
    for name, other in renamed.items():
        Path("d/test", name).rename(Path("d/test", other))
    with pytest.raises(MocoError, match="is not a class of the training split"):
        source()


def test_partly_labelled_data_is_all_trained_on_and_its_labelled_part_is_the_gallery(capsys):
    for split, numbers in (("train", range(60)), ("test", range(100, 130))):
        labels = [-1 if 30 <= number < 60 else number % 3 for number in numbers]
        pq.write_table(pa.table({"image": list(map(ppm, numbers)), "label": labels}), at(f"{split}.parquet"))
    found, drawn = source(), source("data.held_out=validation")
    assert (found.size, found.benchmark.train.count, found.benchmark.held_out.count) == (60, 30, 30)
    assert (drawn.size, drawn.benchmark.train.count, drawn.benchmark.held_out.count) == (57, 27, 3)
    assert "knn" in run(FOLDER, KNN)
    assert "labels for all training samples" in refused(capsys, "train", *words(FOLDER, "method.name=supcon"))


def test_unlabelled_files_may_lie_beside_class_folders_or_in_a_folder_of_their_own():
    write_files("train/a/0.ppm", "train/b/0.ppm", "train/0.ppm", "unlabeled/0.ppm", "test/a/0.ppm", "test/b/0.ppm")
    for text, size in (("", 3), ("data.train_names=train,unlabeled", 4)):
        assert (source(text).size, source(text).benchmark.train.count) == (size, 2)


@pytest.mark.parametrize("kind", ["npz", "parquet"])
def test_several_labels_an_image_are_trained_on_and_not_scored(kind, caplog):
    labels = np.random.default_rng(0).integers(0, 2, (8, 14))
    for split, numbers in (("train", range(8)), ("test", range(8, 16))):
        if kind == "npz":
            np.savez(at(f"{split}.npz"), images=np.stack(list(map(pixels, numbers))), labels=labels)
        else:
            pq.write_table(
                pa.table({"image": list(map(ppm, numbers)), "label": labels.tolist()}), at(f"{split}.parquet")
            )
    summary = run(FOLDER, KNN)
    assert (summary["train_samples"], summary["split"]) == (8, None) and "cannot be scored" in caplog.text


def test_a_path_keeps_its_no_break_space():
    write_files("a\xa0b.ppm")
    write_csv("list.csv", ("image",), [("a\xa0b.ppm",)])
    assert source().size == 1


def test_the_limit_counts_the_pairs_that_are_trained_on(data):
    assert build_source(config(CASES["limited_pairs"]().format(bert=data / "bert")), CPU).size == 30


@pytest.mark.parametrize("recipe", ["sbert", "simcse", "retrieval"])
def test_validation_is_scored_where_the_test_scores_are_secret(recipe, data, caplog):
    caplog.set_level(logging.INFO, "moco")
    for start, split in enumerate(("train", "validation", "test")):
        numbers = range(100 * start, 100 * start + 12)
        rows = [
            {"text": sentence(n), "second": sentence(1000 + n), "score": -1 if start == 2 else n % 6} for n in numbers
        ]
        write_lines(f"{split}.jsonl", rows)
    found = build_source(config(f"recipe={recipe} data.root=d model.backbone={data}/bert data.min_score=4"), CPU)
    assert found.splits.split == "validation" and found.benchmark and "12 test samples without" in caplog.text


def test_text_in_shards_and_in_split_folders_is_read(data):
    for split, starts in (("train", (0, 20)), ("test", (100,))):
        for shard, start in enumerate(starts):
            rows = [
                {"text": sentence(n), "second": sentence(1000 + n), "score": 4 + n % 2}
                for n in range(start, start + 20)
            ]
            pq.write_table(pa.Table.from_pylist(rows), at(f"data/{split}/train-0000{shard}-of-00002.parquet"))
    layer = recipe_words("sbert", data), "data.root=d"
    found = build_source(config(*layer), CPU)
    assert (found.size, found.benchmark.first.count) == (40, 20)
    assert build_source(config(*layer, "data.root=d/data/train"), CPU).size == 40
    at("train.csv").write_text("text,second\na,b")
    at("train_old.jsonl").write_text(json.dumps({"text": "c", "second": "d"}))
    with pytest.raises(MocoError, match="both look like the train split"):
        build_source(config(*layer), CPU)
