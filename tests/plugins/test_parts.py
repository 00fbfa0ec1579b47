"""Foreign parts through the commands: their settings, what a run saves of them, and their faults."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import moco
from moco.commands.main import main
from moco.config import plugins
from moco.errors import MocoError
from moco.runs.folder import RunFolder
from tests.helpers import ROOT, batch_at, config, refused, run, settings, take_steps, trainer, words
from tests.methods.test_resume import assert_resumes_exactly
from tests.recording import take_gpu_path

PLUGIN = "--plugin=mine.py"


@pytest.fixture
def mine():
    shutil.copy(Path(__file__).with_name("all_kinds.py"), "mine.py")
    plugins.load(["mine.py"])


def write(body):
    Path("mine.py").write_text(f"import random, numpy as np, torch, moco\n{body}\n")


def test_keyword_only_parameters_are_settings(mine, capsys):
    assert config("model.backbone=tiny TINY_width=1e1").model_dump()["tiny"] == {"width": 10}
    assert "tiny" not in config().model_dump()
    for given, message in {
        "model.backbone=tiny tiny.widht=3": "Did you mean tiny.width?",
        "model.backbone=tiny tiny.width=wide": "tiny.width=wide: Input should be a valid integer",
        "augment.views=shaken augment.crop=0.2": "the views shaken does not take it",
        "tiny.width=3": "does not use the part tiny",
        "method.loss=softend": "Did you mean softened?",
        "method.name=simclr method.loss=softened": "has a loss of its own",
        "method.loss=softened method.age_decay=0.9": "would ignore method.age_decay",
        "method.name=conpl queue.kind=bank method.age_decay=0.9": "would ignore method.age_decay",
    }.items():
        assert message in refused(capsys, "train", *given.split())
    assert main(["train", "--help", PLUGIN]) == 0 and "tiny.width=8 (int)" in capsys.readouterr().out


def test_an_agents_arguments_name_the_plugin_and_its_settings(mine, forgotten):
    forgotten()
    assert main(["train", *words("model.backbone=tiny out=run"), "--tiny={'width': 4}", PLUGIN]) == 0
    assert moco.open_run("run").settings["tiny.width"] == 4


def test_a_stored_part_whose_name_we_have_since_taken_is_not_mistaken_for_ours(forgotten, capsys):
    loss = "def loss(queries, keys, candidates, *, weight=1.0):\n    return -weight * (queries * keys).sum(1)"
    write(f"@moco.register('loss', 'my_contrastive')\n{loss}")
    assert main(["train", *words("method.loss=my_contrastive out=run"), "my_contrastive.weight=2", PLUGIN]) == 0
    saved = Path("run/config.yaml")
    saved.write_text(saved.read_text().replace("my_contrastive", "contrastive"))
    forgotten()
    stored = RunFolder("run").config()
    assert stored.loss_part.foreign and float(stored.options(stored.loss_part)["weight"]) == 2
    longer = "train", "train.extend=run", "train.steps=8", "out=longer"
    assert "needs the loss my_contrastive: pass --plugin mine.py" in refused(capsys, *longer)
    assert main([*longer, PLUGIN]) == 0


def test_a_shipped_loss_can_be_named_apart_from_its_method():
    apart, named = (take_steps(trainer(case), 3)[-1]["loss"] for case in ("method.loss=supcon", "method.name=supcon"))
    assert apart == named and config("method.loss=supcon").uses_labels


@pytest.mark.parametrize("case", ["data.name=cells augment.views=shaken", "data.name=stripes method.name=doubled"])
def test_parts_that_draw_at_random_resume_exactly_and_replay_without_drift(mine, monkeypatch, case):
    frozen = "model.backbone=tiny method.loss=softened refresh.policy=at_random method.momentum=1"
    assert_resumes_exactly(monkeypatch, case, frozen)
    assert RunFolder("whole").summary()["drift_worst"] < 1e-9 and RunFolder("whole").summary()["refresh_samples"] == 80


def test_a_foreign_loss_gets_the_chosen_negatives_and_the_log_counts_them(mine):
    seen = []
    moco.register("loss", "watched")(
        lambda q, k, candidates: (seen.append(candidates.allowed.sum(1)), -(q * k).sum(1))[1]
    )
    row = take_steps(trainer("method.loss=watched negatives.strategy=mined negatives.count=5"), 2)[1]
    with pytest.raises(MocoError, match="temperature would be ignored"):
        config("method.loss=watched method.temperature=0.1")
    assert seen[-1].tolist() == [5] * 32 and row["negatives"] == 5 and "chance" not in row


def test_a_saved_run_imports_nothing_and_asks_for_the_parts_that_a_command_needs(mine, forgotten, capsys):
    run("model.backbone=tiny tiny.width=4 method.loss=softened data.name=cells augment.views=shaken out=run")
    assert str(Path("mine.py").resolve()) not in Path("run/config.yaml").read_text()
    for command in ("train run/config.yaml", "eval run", "export run out.safetensors"):
        forgotten()
        assert "the backbone tiny: pass --plugin mine.py" in refused(capsys, *command.split())
    assert main(["report", "run"]) == 0
    assert (
        main(["export", "run", "out.safetensors", PLUGIN])
        == main(["eval", "run", "margin.scale=2", "eval.metrics=margin", PLUGIN])
        == 0
    )
    assert moco.load_backbone("out.safetensors").model.weight.equal(moco.open_run("run").backbone().model.weight)
    forgotten()
    with pytest.raises(MocoError, match="backbone tiny"):
        moco.load_backbone("out.safetensors")


def test_a_changed_plugin_is_named_before_resuming_and_is_not_reused(mine, forgotten, capsys, trials_here):
    def edited():
        Path("mine.py").write_text(Path("mine.py").read_text() + "#")
        forgotten()
        capsys.readouterr()

    given = [PLUGIN, *words("model.backbone=tiny train.steps=2 data.held_out=test")]
    assert main(["sweep", *given, "out=sweeps/a"]) == main(["sweep", *given, "--reuse", "out=sweeps/b"]) == 0
    assert "reused from" in capsys.readouterr().out
    edited()
    assert main(["sweep", *given, "--reuse", "out=sweeps/c"]) == 0 and "reused from" not in capsys.readouterr().out
    folder = RunFolder(next(Path("sweeps/a").glob("trial-*")))
    assert "another version of the backbone tiny" in refused(capsys, "train", folder.config_file, PLUGIN)
    assert (
        main(["export", str(folder.path), "out.safetensors", PLUGIN]) == 0 and "has changed" in capsys.readouterr().err
    )
    folder.summary_file.unlink()
    assert main(["train", str(folder.config_file), PLUGIN]) == 0 and "has changed" in capsys.readouterr().err
    assert folder.changed_parts(folder.config()) and main(["train", str(folder.config_file), PLUGIN]) == 0


FRESH = "np.random.default_rng().random()"
FAULTS = {
    "model.backbone=x": [
        (
            "backbone",
            "lambda channels: torch.nn.Conv2d(channels, 4, 3)",
            "the backbone x must turn (2, 1, 16, 16) into",
        ),
        ("backbone", "lambda chanels: None", "Did you mean channels?"),
    ],
    "method.loss=x": [
        ("loss", "lambda q, k, c: (q * k).sum()", "the loss x must give one loss for each query, (32,); it gave ()"),
        ("loss", "lambda q, k, c: (q @ c.features.T).logsumexp(1)", "Mask by `candidates.allowed`"),
        ("loss", "type('L', (torch.nn.Module,), {})", "must be a function"),
        ("loss", f"lambda q, k, c: (q * k).sum(1) * {FRESH}", "the loss x gave another result"),
    ],
    "augment.views=x": [
        ("views", f"lambda: lambda image: torch.full((1, 16, 16), {FRESH})", "the views x gave another result"),
        ("views", "lambda size: lambda image: torch.zeros(3, 5, 5)", "view 0 of shape (3, 5, 5), not (1, 16, 16)"),
        ("views", "lambda: lambda image: torch.full((1, 16, 16), -2.0)", "has no Normalize"),
    ],
    "data.name=x": [
        ("dataset", "lambda split: [torch.randn(3, 8, 8)]", "train item 0 has values from"),
        ("dataset", "lambda split: iter([])", "not a map-style data set"),
        (
            "dataset",
            "lambda split: type('D', (), {'__len__': lambda s: 9, "
            "'__getitem__': lambda s, i: torch.randint(9, (8, 8))})()",
            "gives another image each time",
        ),
    ],
    "refresh.policy=x": [
        (
            "policy",
            "type('P', (moco.Policy,), {'refresh': lambda s, bucket, present: "
            f"int(bucket.features.mul_({FRESH}).numel() * 0)}})",
            "the policy x gave another result",
        )
    ],
    "eval.metrics=x": [("metric", "lambda features: features", "the metric x must give a number")],
}


@pytest.mark.parametrize(
    ("case", "kind", "part", "message"), [(k, *one) for k, faults in FAULTS.items() for one in faults]
)
def test_a_wrong_shape_or_a_part_that_does_not_repeat_is_named(case, kind, part, message, capsys):
    write(f"part = {part}\npart.__module__ = __name__\nmoco.register({kind!r}, 'x')(part)")
    error = refused(capsys, "train", PLUGIN, *words(case))
    assert message in error and "Traceback" not in error


@pytest.mark.parametrize(
    "body",
    [
        "open('absent.txt')",
        "moco.register('loss', 'x')(lambda q, k, c: open('absent.txt'))",
    ],
)
def test_an_error_inside_a_part_shows_its_traceback(body, capsys):
    write(body)
    error = refused(capsys, "train", PLUGIN, *words("method.loss=x"))
    assert 'mine.py", line 2' in error and error.splitlines()[-1].startswith("moco: ")


def test_a_plugin_that_is_absent_or_no_python_is_named(capsys):
    write("def broken(:")
    for name, message in {
        "mine.py": "mine.py, line 2",
        "other.py": "no such file",
        "no_such_module": "neither",
    }.items():
        assert message in refused(capsys, "train", f"--plugin={name}")


def test_names_and_traits_are_checked(mine):
    def sized(channels, *, width=1): ...

    def nested(channels, *, layer=torch.nn.ReLU): ...

    for arguments, traits, part, message in (
        (("backbon", "x"), {}, sized, "Did you mean backbone"),
        (("backbone", "convnet16"), {}, sized, "registered already, by moco"),
        (("backbone", "tiny"), {}, sized, r"registered already, by mine\.py"),
        (("backbone", "queue"), {}, sized, "would share the name"),
        (("backbone", "x"), {"capturabel": True}, sized, "Did you mean capturable"),
        (("backbone", "x"), {}, nested, r"x\.layer would be a setting"),
    ):
        with pytest.raises(MocoError, match=message):
            moco.register(*arguments, **traits)(part)


def test_a_foreign_part_is_captured_only_if_it_says_so(monkeypatch, caplog):
    take_gpu_path(monkeypatch.setattr)
    plugins.load(ROOT / f"examples/{name}.py" for name in ("decoupled", "mixing"))
    assert run("method.loss=decoupled train.steps=12 staleness.every=0")["captured"]
    assert (
        not run("method.loss=mixing")["captured"] and "the loss mixing is not registered as capturable" in caplog.text
    )


@pytest.mark.parametrize("case", ["decoupled decoupled.sigma=0.5", "neighbours neighbours.share=0.5", "mixing"])
def test_the_example_losses_train_and_resume(case, monkeypatch):
    plugins.load([ROOT / f"examples/{case.split()[0]}.py"])
    assert_resumes_exactly(monkeypatch, f"method.loss={case}")
    assert all(math.isfinite(row["loss"]) for row in RunFolder("whole").rows())


def test_the_example_losses_against_infonce():
    plugins.load(ROOT / f"examples/{name}.py" for name in ("decoupled", "neighbours", "mixing"))
    take_steps(source := trainer(), 2)

    def loss(case):
        built = trainer(case)
        built.learner.load_state_dict(source.learner.state_dict())
        batch, method = batch_at(built, 2), built.learner.method
        query, key = method.encode(batch, 0)[:1].detach(), method.encode(batch, 1)[:1].detach()
        batch.mine, batch.stats = slice(0, 1), None
        return float(method.loss(query, key, method.store.candidates(batch, None)))

    plain = loss("")
    assert loss("method.loss=decoupled") == pytest.approx(math.log(math.expm1(plain)), abs=1e-4)
    assert (
        loss("method.loss=neighbours neighbours.share=0")
        == pytest.approx(plain, abs=1e-5)
        != loss("method.loss=neighbours")
    )
    assert loss("method.loss=mixing mixing.pairs=0 mixing.with_query=0") == pytest.approx(plain, abs=1e-5)
    assert loss("method.loss=mixing") > plain


def test_a_policys_counter_is_saved_and_a_subclass_may_pass_its_arguments_on(monkeypatch):
    @moco.register("policy", "counting")
    class Counting(moco.Policy):
        calls = 0

        def refresh(self, bucket, present):
            self.calls += 1
            return bucket.refresh(
                bucket.first_groups(np.arange(bucket.written)[self.calls * 8 :], 1), present.encode, present.step
            )

    @moco.register("method", "passing")
    class Passing(moco.MoCo):
        def __init__(self, *arguments, weight: float = 2, **options):
            super().__init__(*arguments, **options)

    assert_resumes_exactly(monkeypatch, "refresh.policy=counting method.name=passing passing.weight=3")


def test_a_metric_cannot_spoil_the_features_of_the_next():
    moco.register("metric", "spoiling")(lambda features: features.zero_().sum())
    assert run("eval.metrics=spoiling,knn eval.during=0")["knn"] == run("eval.metrics=knn eval.during=0")["knn"]


def test_an_edited_file_is_loaded_again():
    for score in (7, 88):
        write(f"moco.register('metric', 'fixed')(lambda features: {score})")
        assert (
            moco.train(None, settings(f"eval.metrics=fixed out={score}"), plugins="mine.py").summary["fixed"] == score
        )
