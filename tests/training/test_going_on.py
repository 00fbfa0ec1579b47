"""`train.extend`, `train.keep`, and the word on a run that ends below its start."""

import shutil
from pathlib import Path

import pytest

import moco
from moco.commands.main import main
from moco.errors import MocoError
from moco.runs import checkpoint
from moco.runs.folder import RunFolder
from moco.training.loop import Trainer
from tests.helpers import assert_identical, image_folder, refused, run, untimed, words

CONSTANT = "train.schedule=constant train.warmup_epochs=0.5 train.backbone_lr=0.01 train.head_steps=1 train.clip=1"
SCORED = "eval.metrics=knn data.held_out=validation train.steps=4 eval.during=3"


def state(path):
    return untimed(checkpoint.load(Path(path)))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*")}


def script(monkeypatch, scores):
    """The kNN score of each step."""
    monkeypatch.setattr("moco.runs.build.Evaluator.__call__", lambda self, encoder, step, poll: {"knn": scores[step]})


@pytest.mark.parametrize("case", ["refresh.policy=oldest", "queue.kind=bank train.optimizer=adamw"])
def test_at_a_constant_rate_an_extended_run_is_one_long_run_and_leaves_the_old_one_alone(case):
    run(CONSTANT, case, "train.steps=8 out=long")
    run(CONSTANT, case, "train.steps=3 out=first")
    before = contents("first")
    run(CONSTANT, case, "train.steps=6 train.extend=first out=second")  # it measures at its end, as `long` does there
    assert contents("first") == before
    shutil.rmtree("first")
    assert main(["train", "train.extend=second", "train.epochs=2"]) == 0  # which takes that run's settings
    (third,) = Path("runs").glob("second-*")
    assert_identical(state(third / "checkpoint.pt"), state("long/checkpoint.pt"))
    assert untimed(RunFolder(third).rows()) == untimed(RunFolder("long").rows())
    assert main(["train", "second/config.yaml"]) == 0


def test_any_other_schedule_joins_that_of_the_long_run():
    run("out=long")
    run("train.steps=3 out=first")
    run("train.extend=first out=second")
    long, first, second = ([row["lr"] for row in RunFolder(name).rows()] for name in ("long", "first", "second"))
    assert second == first + long[3:]


@pytest.mark.parametrize("dies_in", ["state_dict", "_advance"])
def test_an_extension_that_dies_at_once_goes_on(dies_in, monkeypatch):
    run(CONSTANT, "out=long")
    run(CONSTANT, "train.steps=3 out=first")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, dies_in, lambda *given: 1 / 0)
        run(CONSTANT, "train.extend=first out=second")
    run(CONSTANT, "train.extend=first out=second")
    assert_identical(state("second/checkpoint.pt"), state("long/checkpoint.pt"))
    assert untimed(RunFolder("second").rows()) == untimed(RunFolder("long").rows())


def test_what_cannot_be_extended_is_refused_in_a_line(capsys):
    own = "data.name=folder data.root=images train.steps=2"
    image_folder(Path("images"))
    run(own, "out=first")
    before = contents("first")

    def message(text):
        return refused(capsys, "train", *words(own, "train.extend=first train.steps=4 out=second", text))

    assert "neither a run folder" in message("train.extend=absent")
    assert "queue.size (80 there, 64 here)" in message("queue.size=64")
    assert "has had 2 steps" in message("train.steps=2")
    assert "outside it" in message("out=first") and "outside it" in message("out=first/more")
    assert contents("first") == before
    Path("images/test/red/0.png").unlink()
    assert "1 removed" in message("")
    Path("first/metrics.jsonl").write_text("")
    assert "has lost rows" in message("")
    Path("first/summary.json").unlink()
    assert "is unfinished" in message("")


def test_kept_checkpoints_are_the_states_of_their_steps_and_every_command_opens_them(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        script(patch, [10, 30, 50, 50, 40])
        summary = run(CONSTANT, SCORED, "train.keep=best,evaluations out=run")
        run(CONSTANT, SCORED, "train.steps=2 out=short")
        assert (summary["best_step"], summary["best_knn"], summary["knn"]) == (2, 50, 40)
        assert sorted(path.name for path in Path("run").glob("step-*")) == [f"step-00000{n}.pt" for n in range(5)]
        assert_identical(state("run/best.pt"), state("short/checkpoint.pt"))
        assert_identical(state("run/step-000002.pt"), state("short/checkpoint.pt"))
        run(CONSTANT, SCORED, "train.extend=run/best.pt train.keep=best out=again")
    assert_identical(state("again/checkpoint.pt"), state("run/checkpoint.pt"))
    assert_identical(state("again/best.pt"), state("run/best.pt"))
    image_folder(Path("images"), each=1)
    assert main(["eval", "run/best.pt", "eval.metrics=knn"]) == main(["embed", "run/best.pt", "images", "a.npz"]) == 0
    assert main(["export", "run/best.pt", "best.safetensors"]) == 0
    exported, expected = moco.load_backbone("best.safetensors"), moco.open_run("short").backbone()
    assert_identical(exported.state_dict(), expected.state_dict())


def test_a_warm_start_from_a_kept_checkpoint_knows_what_it_was_trained_on(capsys):
    run("eval.metrics=knn eval.during=0 train.steps=1 data.limit=null train.keep=evaluations out=run")
    assert "was trained on" in refused(capsys, "train", *words(SCORED, "model.weights=run/step-000001.pt"))


@pytest.mark.parametrize(
    ("case", "expected"),
    [("data.held_out=test", "test split"), ("eval.metrics=[]", "has none"), ("eval.metrics=geometry", "that ranks")],
)
def test_the_best_is_chosen_only_by_a_validation_score(case, expected):
    with pytest.raises(MocoError, match=expected):
        run(SCORED, "train.keep=best", case)


@pytest.mark.parametrize(("last", "said"), [(49.5, True), (50, False)])
def test_a_run_that_ends_below_its_start_says_so(last, said, monkeypatch, caplog):
    script(monkeypatch, [50, 60, 40, 70, last, 60, 55, 40, 45])
    assert run(SCORED, "out=run").get("ended_below_start", False) == said
    assert ("worse than it began: knn was 50.00 at step 0, and is 49.50 now" in caplog.text) == said
    assert "ended_below_start" not in run(SCORED, "train.extend=run train.steps=5 out=more")
    assert run(SCORED, "train.extend=more train.steps=6 out=most")["ended_below_start"]
    run(SCORED, "train.extend=most train.steps=7 out=low")
    assert run(SCORED, "train.extend=low train.steps=8 out=rising")["ended_below_start"]  # above 40, but below 50
