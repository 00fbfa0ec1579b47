"""A run remembers its data: nothing trained on is scored, and a change is refused by name."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from moco.commands.main import main
from moco.data.manifest import MANIFEST_FILE
from moco.errors import MocoError
from moco.runs.folder import RunFolder
from moco.runs.opening import build_source
from moco.runs.record import data_fingerprint
from moco.studies.evaluate import evaluate
from tests.data.earlier import known_from
from tests.fixtures import recipe_words, write_csv
from tests.helpers import CPU, config, image_folder, refused, run, trainer, words

FOLDER = "data.name=folder data.root=d eval.metrics=knn eval.knn_k=3 eval.during=0 out=run"
KNN = {"eval.metrics": "knn"}
KINDS = {"simcse": "pairs", "fewrel_supcon": "relations", "clip": "captions", "eeg": "series", "movielens": "ratings"}


def copied(name, data):
    shutil.copytree(data / KINDS[name], "d")
    return recipe_words(name, data), "data.root=d out=run"


def unfinish():
    Path("run/summary.json").unlink()


def edit(path, change):
    Path(path).write_text("\n".join(change(Path(path).read_text().splitlines())))


@pytest.mark.parametrize("target", ["run", "run/checkpoint.pt", "out.safetensors"])
def test_a_split_that_is_drawn_again_is_not_scored(target, data, capsys):
    run(*copied("eeg", data))
    assert main(["export", "run", "out.safetensors"]) == 0
    for name in ("fast", "slow"):
        Path(f"d/{name}/0.csv").unlink()
    message = refused(capsys, "eval", target)
    named = "was trained on" in message and "2 removed (fast/0.csv, slow/0.csv)" in message
    assert "has changed" in message if target == "out.safetensors" else named
    assert not [*Path().rglob("*eval-*")]


@pytest.mark.parametrize("name", KINDS)
def test_the_tenth_that_was_trained_on_is_not_scored_wherever_the_data_is(name, data, capsys):
    run(*copied(name, data))
    assert "was trained on" in refused(capsys, "eval", "run", "data.held_out=validation")
    shutil.move("d", "moved")
    for target in ("run", "run/checkpoint.pt"):
        assert "was trained on" in refused(capsys, "eval", target, "data.held_out=validation", "data.root=moved")


@pytest.mark.parametrize("twin", [False, True])
def test_a_trained_image_is_known_under_another_name_in_other_data(twin, capsys):
    image_folder(Path("d"), size=(64, 64), suffix="bmp")
    if twin:  # then the run has read it whole
        shutil.copy("d/train/red/3.bmp", "d/train/red/twin.bmp")
    run(FOLDER, "data.size=16")
    image_folder(Path("other"), size=(20, 20))
    shutil.copy("d/train/red/3.bmp", "other/test/red/stray.bmp")
    message = refused(capsys, "eval", "run", "data.root=other")
    assert "trained on 1 of the 49 samples of this test split, such as test/red/stray.bmp" in message


def test_every_score_names_its_split_and_another_root_keeps_it(capsys):
    image_folder(Path("d"))
    summary = run(FOLDER, "data.held_out=validation")
    shutil.copytree("d", "copy")
    for extra, split in (("data.root=copy", "validation"), ("data.held_out=test", "test")):
        assert main(["eval", "run", "eval.metrics=knn", extra]) == 0
        (path,) = Path("run").glob("eval-*.json")
        result = json.loads(path.read_text())
        assert (result["split"], result["data_fingerprint"]) == (split, summary["data_fingerprint"])
        assert f"the {split} split" in capsys.readouterr().out
        assert f"the {split} split" in path.with_suffix(".html").read_text()
        path.unlink()
    assert summary["split"] == "validation"


@pytest.mark.parametrize(("splits", "scored"), [(["train", "val"], "validation"), (["train"], None)])
def test_the_summary_names_what_was_scored_and_not_what_was_asked_for(splits, scored):
    image_folder(Path("d"), splits)
    assert run(FOLDER, "data.held_out=test")["split"] == scored


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: Path("d/test/red/1.png").unlink(), "1 removed (test/red/1.png)"),
        (lambda: shutil.rmtree("d/test/red") or shutil.rmtree("d/train/red"), "32 removed (test/red/0.png, "),
        (lambda: Image.new("RGB", (16, 16)).save("d/train/red/1.png"), "1 altered (train/red/1.png)"),
        (lambda: shutil.move("d/test/red/1.png", "d/test/blue/x.png"), "1 added (test/blue/x.png)"),
    ],
)
def test_changed_images_are_named(change, message, finished, capsys):
    image_folder(Path("d"))
    run(FOLDER)
    if not finished:
        unfinish()
    change()
    assert message in refused(capsys, "train", *words(FOLDER))


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("simcse", "sts-test.csv", lambda rows: rows[1:], "1 removed (sts-test.csv line 1)"),
        ("simcse", "sts-test.csv", lambda rows: [rows[0] + ".5", *rows[1:]], "1 altered (sts-test.csv line 1)"),
        ("simcse", "sts-train.csv", lambda rows: rows[::-1], "another order"),
        ("fewrel_supcon", "labels.csv", lambda rows: [*rows[:-1], rows[-1] + " a"], "1 altered (labels.csv line 7)"),
        ("clip", "test/red/0.png", None, "1 altered (captions.csv line 34)"),
        ("eeg", "fast/3.csv", lambda rows: [*rows[:-1], "139,0.5,0.5"], "1 altered (fast/3.csv)"),
        ("movielens", "ratings.csv", lambda rows: [*rows, rows[-1]], "1 added (ratings.csv line 146)"),
    ],
)
def test_changed_rows_and_recordings_are_named(name, file, change, message, data, capsys):
    run(*(layers := copied(name, data)))
    if change:
        edit(f"d/{file}", change)
    else:
        Image.new("RGB", (16, 16)).save(f"d/{file}")
    assert message in refused(capsys, "train", *words(*layers))


def test_an_item_that_takes_the_place_of_another_is_refused(data, capsys):
    run(*copied("movielens", data))
    edit("d/ratings.csv", lambda rows: [row.replace(",7,4,", ",new,4,") for row in rows])
    assert "2 items (7, new)" in refused(capsys, "eval", "run")


def test_a_fresh_copy_is_no_change():
    image_folder(Path("first"))
    shutil.copytree("first", "d")
    summary = run(FOLDER)
    shutil.rmtree("d")
    shutil.copytree("first", "d", copy_function=shutil.copyfile)
    assert run(FOLDER).items() >= summary.items()
    unfinish()
    assert run(FOLDER)["data_fingerprint"] == summary["data_fingerprint"]


@pytest.mark.parametrize("name", KINDS)
def test_the_fingerprint_follows_the_data_and_not_the_settings(name, data):
    layers = copied(name, data)
    others = (
        "data.limit=40 data.held_out=validation data.window=16 data.min_score=3",
        f"data.root={data / KINDS[name]}",
    )
    prints = {data_fingerprint(build_source(config(*layers, other), CPU)) for other in ("", *others)}
    last = max(path for path in Path("d").rglob("*") if path.suffix in (".csv", ".jsonl"))
    edit(last, lambda rows: [*rows[:-2], rows[-1], rows[-2]])
    assert len(prints) == 1 and data_fingerprint(build_source(config(*layers), CPU)) not in prints


def test_an_image_that_stopped_the_run_may_be_replaced_and_no_other(capsys):
    image_folder(Path("d"))
    layers = (FOLDER, "data.stream=true eval.metrics=[] train.batch_size=8 train.checkpoint_every=1")
    built = trainer(*layers)
    late = Path(built.learner.planner.source.images.files.sample(built.order.ids(5)[0]).name)
    late.write_bytes(late.read_bytes()[:100])
    assert (
        f"{late} cannot be read" in refused(capsys, "train", *words(*layers)) and RunFolder("run").checkpoint.exists()
    )
    Image.new("RGB", (16, 16), "red").save(late)
    other = Path("d/test/red/0.png")
    intact = other.read_bytes()
    Image.new("RGB", (16, 16)).save(other)
    assert "test/red/0.png" in refused(capsys, "train", *words(*layers))
    other.write_bytes(intact)
    assert run(*layers)["steps"] == 6 and run(*layers)["steps"] == 6


def test_a_grown_test_split_is_scored_and_the_change_is_named(caplog):
    image_folder(Path("d"))
    run(FOLDER)
    Image.new("RGB", (16, 16), (200, 50, 50)).save("d/test/red/new.png")
    assert evaluate(Path("run"), KNN)["knn"] > 90 and "1 added (test/red/new.png)" in caplog.text


def test_a_damaged_manifest_is_named():
    run("out=run")
    Path("run", MANIFEST_FILE).write_bytes(Path("run", MANIFEST_FILE).read_bytes()[:500])
    with pytest.raises(MocoError, match=f"{MANIFEST_FILE} is damaged"):
        evaluate(Path("run"), KNN)


def test_a_run_starts_by_saying_what_it_read_and_left_out(caplog):
    caplog.set_level(logging.INFO, "moco")
    image_folder(Path("d"), ("train", "test", "unlabeled"))
    shutil.copy("d/test/red/0.png", "d/train/red/leak.png")
    for name in ("a.pnm", "b.pbm"):
        Image.new("1", (16, 16), name == "a.pnm").save(f"d/train/red/{name}", "PPM")
    for name in ("scan.nii", "photo.cr2"):
        Path("d/train/red", name).write_text("?")
    assert build_source(config(FOLDER), CPU).size == 50
    for said in (
        "51 train, 48 test, in 3 classes (blue, green, red)",
        "2 files of a type that is not read (.cr2, .nii)",
        "unlabeled (48 files)",
        "1 of 51 training samples that share content with held-out ones, such as train/red/leak.png",
        "The test split has 48 samples",
    ):
        assert said in caplog.text


@pytest.mark.parametrize(("name", "size"), [("simcse", 36), ("sbert", 18)])
def test_a_format_1_run_keeps_its_split_by_row_and_by_file_name(name, size, data):
    rows = [(f"a {'cat ' * row}", f"the {'dog ' * row}", 4, "test" if row % 2 else "train") for row in range(20)]
    write_csv(Path("d/train.csv"), [("text", "second", "score", "split"), *rows])
    write_csv(Path("d/test.csv"), [row[:3] for row in rows])
    settings = config(recipe_words(name, data), "data.root=d data.held_out=validation")
    found = build_source(settings, CPU, known_from(settings, {"kind": "text"}))
    assert (found.size, found.benchmark.first.count, found.content) == (size, 2, None)
    assert found.known.fingerprint is None


def test_a_format_1_run_keeps_the_rows_and_columns_that_it_read(data):
    for index in range(10):
        rows = [(t, np.sin(t + index), index % 2) for t in range(31)]
        write_csv(
            Path(f"d/{('Training', 'Testing')[index % 2]}/{index}.csv"), [(0, 1, 2), *rows[:9], ("",) * 3, *rows[9:]]
        )
    like = {"kind": "series", "channels": 3, "names": [], "window": 32, "mean": [0] * 3, "std": [1] * 3}
    settings = config(recipe_words("eeg", data), "data.root=d")
    found = build_source(settings, CPU, known_from(settings, like))
    assert (found.size, [found.inputs[0].as_dict()], found.benchmark.classes) == (8, [like], ["Testing", "Training"])
    assert found.benchmark.train.read(np.arange(1))[0, :, 0].tolist() == [0, 1, 2]


def test_a_format_1_run_is_not_scored_on_what_it_trained_on(capsys):
    shutil.copytree(Path(__file__).parents[1] / "formats/1", "run")
    assert "was trained on" in refused(capsys, "eval", "run", "data.held_out=validation")


def test_a_warm_start_scores_nothing_that_its_parent_trained_on(capsys):
    image_folder(Path("d"))
    assert main(["train", *words(FOLDER, "out=parent")]) == 0
    child = (FOLDER, "model.weights=parent data.held_out=validation out=child")
    assert "was trained on 6 of the 6" in refused(capsys, "train", *words(*child, "eval.metrics=knn"))
    assert main(["train", *words(*child, "eval.metrics=[]")]) == 0
    assert "was trained on 6 of the 6" in refused(capsys, "eval", "child")
