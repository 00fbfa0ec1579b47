"""A sweep chooses on validation, tests its choice alone, and keeps to one version of its data."""

import shutil
from pathlib import Path

import pytest

from moco.commands.main import main
from moco.config import recipes
from moco.config.parse import as_saved
from moco.runs import checkpoint
from moco.runs.folder import MANIFEST, RunFolder
from moco.runs.train import train
from moco.studies.evaluate import evaluate
from moco.studies.sweep import launch
from moco.studies.sweep.plan import for_agent
from moco.system.formats import write_json
from tests.fixtures import recipe_words
from tests.helpers import image_folder, refused, words
from tests.sweep.test_sweep import planned, results

IMAGES = "data.name=folder data.root=images eval.metrics=knn eval.during=0 train.steps=2 train.batch_size=16 out=sweep"
# The sweep in format_1/ is this command's, as release 0.1.0 left it when stopped in its second trial.
RELEASED = (
    "digits train.steps=40 train.batch_size=32 model.bn_group=8 model.dim=8 model.hidden=8 method.momentum=0 "
    "data.limit=128 eval.during=0 train.precision=fp32 train.device=cpu"
)


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """Trials run in this process, which saves importing torch for each."""
    trials = []

    class Ended:
        def __init__(self, trial, *_):
            trials.append(trial)
            train(trial.config)

        def poll(self):
            return 0

    monkeypatch.setattr(launch, "_start", Ended)
    return trials


def swept(capsys, *arguments):
    assert main(["sweep", *arguments]) == 0
    return "".join(capsys.readouterr())


def test_a_sweep_chooses_on_validation_and_tests_its_choice_once(capsys):
    arguments = words("train.lr=0,0.1 seed=0,1 eval.metrics=knn eval.during=0 out=sweep")
    output, rows = swept(capsys, *arguments), results()
    assert {RunFolder(f"sweep/{row['folder']}").config().data.held_out for row in rows} == {"validation"}
    best = max((rows[:2], rows[2:]), key=lambda arm: sum(float(row["knn"]) for row in arm))
    assert [row for row in rows if row["test_knn"]] == best and len(list(Path("sweep").glob("*/eval-*.json"))) == 2
    assert f"no part in the choice, “train.lr={best[0]['train.lr']}” scores" in output
    assert "Scoring" not in swept(capsys, *arguments) and results() == rows
    alone = evaluate(Path("sweep", best[0]["folder"]), {"data.held_out": "test", "eval.metrics": "knn"})
    assert float(best[0]["test_knn"]) == alone["knn"] != float(best[0]["knn"])


def test_an_array_tests_only_when_its_last_trial_has_ended(capsys):
    arguments = words("queue.size=16,32 eval.metrics=knn eval.during=0 out=sweep")
    assert "no test score yet" in swept(capsys, *arguments, "--trial=0")
    assert "On the test split" in swept(capsys, *arguments, "--trial=1")


def test_a_split_that_the_user_names_is_kept(capsys):
    Path("mine.yaml").write_text("recipe: digits\ndata: {held_out: test}")
    for given in (["mine.yaml"], ["digits", "data.held_out=test"], ["digits", "variant=data.held_out=test"]):
        assert planned(*given)[1][0].config.data.held_out == "test"
    output = swept(capsys, "mine.yaml", *words("queue.size=16,32 eval.metrics=knn eval.during=0 out=sweep"))
    assert "No setting is chosen" in output and not list(Path("sweep").glob("*/eval-*"))


def test_a_wandb_agents_trial_is_scored_on_validation_unless_it_names_its_split(monkeypatch):
    def split(**given):
        return for_agent(recipes.load("digits", given), "digits", given).data.held_out

    assert split() == "test"
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    assert (split(), split(variant="data.held_out=test")) == ("validation", "test")


def test_validation_never_stands_in_for_a_missing_test_split(capsys):
    image_folder(Path("images"), ("train", "val"))
    assert "the data has no test split" in swept(capsys, *words(IMAGES)) and "test_knn" not in results()[0]


def test_data_without_answers_is_trained_on_whole(capsys, started):
    image_folder(Path("images"), ("train",))
    swept(capsys, *words(IMAGES, "data.root=images/train/red"))
    assert started[0].config.data.held_out == "test"
    assert "finished" in swept(capsys, *words(IMAGES, "data.root=images/train/red"), "--dry-run")


@pytest.mark.parametrize("more", [[], ["out=other", "--reuse"]])
def test_changed_data_is_refused_before_any_trial_starts(capsys, started, more):
    image_folder(Path("images"))
    swept(capsys, *words(IMAGES, "method.temperature=0.2"))
    before = Path("sweep", MANIFEST).read_text()
    Path("images/test/red/3.png").unlink()
    message = refused(capsys, "sweep", *words(IMAGES, "method.temperature=0.2,0.21", *more[:1]), *more[1:])
    assert started[0].folder.path.name in message and "1 removed" in message and "3.png" in message
    assert len(started) == 1 and Path("sweep", MANIFEST).read_text() == before and not Path("other").exists()


def test_data_that_changes_during_a_sweep_stops_it(capsys, started, monkeypatch):
    image_folder(Path("images"))
    start = launch._start

    def start_and_change(*arguments):
        process = start(*arguments)
        Path("images/train/red/3.png").unlink(missing_ok=True)
        return process

    monkeypatch.setattr(launch, "_start", start_and_change)
    message = refused(capsys, "sweep", *words(IMAGES, "seed=0,1,2"))
    assert len(started) == 2 and started[1].folder.path.name in message


def test_a_released_sweep_opens_and_continues_on_the_test_split(capsys, started):
    shutil.copytree(Path(__file__).with_name("format_1"), "sweeps")
    (root,) = Path("sweeps").iterdir()
    assert main(["report", str(root)]) == 0 and "Finished so far: 1 of 2" in capsys.readouterr().out
    assert "Resuming at step 11" in swept(capsys, *RELEASED.split(), "queue.size=16,32") and len(started) == 1
    output = swept(capsys, *RELEASED.split(), "queue.size=16,32,64")
    assert [(row["split"], row["status"]) for row in results(root)] == [("test", "finished")] * 3
    assert float(results(root)[0]["knn"]) == 70 and len(started) == 2 and "No setting is chosen" in output


def test_a_trial_without_a_fingerprint_is_checked_by_its_checkpoint(capsys):
    shutil.copytree(Path(__file__).with_name("format_1"), "sweeps")
    (finished, cut) = map(RunFolder, sorted(Path("sweeps").glob("*/queue*")))
    saved = checkpoint.load(cut.checkpoint)
    checkpoint.save(finished.checkpoint, saved | {"fingerprint": "of other samples"})
    assert finished.path.name in refused(capsys, "sweep", *RELEASED.split(), "queue.size=16,32")
    checkpoint.save(finished.checkpoint, saved)
    assert "0 of 1 trials to run" in swept(capsys, *RELEASED.split(), "queue.size=16")


def test_a_study_finds_the_folder_that_it_had_before_it_named_its_split():
    root, (trial, *_) = planned("queue_size", "out=sweeps/queue_size-952db7bf")  # as release 0.1.0 names it
    trial.folder.path.mkdir(parents=True)
    trial.folder.write_config(as_saved(trial.config))
    write_json(root / MANIFEST, {"trials": {trial.folder.path.name: trial.values}})
    assert planned("queue_size")[1][0].folder.path == trial.folder.path
    assert planned("queue_size", "data.held_out=validation")[0] != root


def test_a_study_of_transport_keeps_its_folders():
    root, trials = planned("momentum", "out=sweeps/momentum-ae6a6980")
    trials[0].folder.path.mkdir(parents=True)
    trials[0].folder.write_config(as_saved(trials[0].config))
    write_json(root / MANIFEST, {"trials": {trials[0].folder.path.name: trials[0].values}})
    assert (
        planned("momentum")[1][-1].folder.path
        == root / "method.momentum=0.999_refresh.policy=transport_seed=2-ccb76f33"
    )


def test_later_scores_on_changed_data_are_marked_and_printed_without_the_old_tables(capsys):
    image_folder(Path("images"), ("train", "val"))
    swept(capsys, *words(IMAGES))
    Path("images/val/red/3.png").unlink()
    assert main(["eval", "sweep", "eval.metrics=prototype"]) == 0
    assert "prototype (on changed data)" in results()[0] and "prototype" not in results()[0]
    assert "untrained" not in capsys.readouterr().out


def test_a_sweep_of_recordings_counts_them_in_both_splits(capsys, data):
    settings = recipe_words("eeg", data).partition(" ")[2]
    output = swept(capsys, "eeg", *words(settings, "train.steps=1 eval.metrics=knn eval.during=0 out=sweep"))
    assert "validation split (8 windows from 2 recordings)" in output  # 140 rows hold four windows of 32
    assert "On the test split (16 windows from 4 recordings)" in output
