"""The manual's commands and code run, at a tiny size, and what it names exists."""

import csv
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml

from moco.commands.main import main
from moco.config import recipes, registry
from moco.config.parse import FIELDS, from_words
from moco.config.rules import check_launch
from moco.runs.folder import RunFolder
from moco.studies.report.plots import plots
from tests.helpers import ROOT, image_folder, run, write_idx
from tests.models.test_image_weights import publish
from tools import reference
from tools.benchmarks import store_map

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
TRAINING = ("train", "sweep", "ablate", "preview")
TINY = "train.steps=2 train.device=cpu train.precision=fp32 staleness.groups=1"
TINY_FOR = {
    "fashion": "train.batch_size=32",
    "study.yaml": "train.batch_size=32 queue.size=64",
    "folder": "model.backbone=convnet16",
    "adapt": "model.backbone=local-dir:tiny data.size=32 train.batch_size=32 train.head_steps=1",
    "metric": "model.backbone=local-dir:tiny data.size=32 train.head_steps=1",
    "retrieval": "model.backbone=bert",
}


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)
    return [text for kind, text in found if kind == language]


def examples(page):
    return blocks(page, "python")


def commands(page):
    """In the page's order: those in blocks without a language, and those that stand whole in the text."""
    text = re.sub(r"^```\w+\n.*?^```", "", PAGES[page].read_text(), flags=re.S | re.M).replace("\\\n", "")
    lines = re.findall(r"^moco (.+)|`moco (\w+ [^`]+)`", text, re.M)
    return [shlex.split(block or inline, comments=True) for block, inline in lines]


def shrunk(command, recipe, *rest):
    """Two steps, one seed, and a network that needs no download. Of a shipped study, only one trial is trained."""
    if command == "eval" and recipe == "resnet18":
        return [command, "local-dir:tiny", *rest, "data.size=32"]
    if command not in TRAINING:
        return [command, recipe, *rest]
    if recipe.startswith("train.extend"):
        return [command, recipe, *rest, "train.steps=3"]
    small = [*TINY.split(), *TINY_FOR.get(recipe, "").split(), *["seed=0"] * (command in ("sweep", "ablate"))]
    swept = {word.partition("=")[0] for word in rest if not word.startswith("seed=")}
    own = [word for word in rest if not word.startswith("seed=")]
    small = [word for word in small if word.partition("=")[0] not in swept]
    options = ["--no-timing"] if command == "preview" else ["--trial=0"] * (recipe in recipes.names(recipes.STUDIES))
    return [command, recipe, *own, *small, *options]


@pytest.fixture
def desk(monkeypatch, trials_here, data):
    """What the manual's placeholders and downloads stand for."""
    random = np.random.default_rng(0)
    for split, count in (("train", 300), ("t10k", 40)):
        write_idx(Path("fashion-mnist"), split, random.integers(256, size=(count, 28, 28)), np.arange(count) % 3)
    monkeypatch.setattr("moco.data.readers.public._DEBIAN", Path("fashion-mnist"))
    monkeypatch.setattr(registry, "_PARTS", dict(registry._PARTS))
    monkeypatch.setattr("moco.studies.report.page.plots", lambda study: [])  # drawing would take most of the time
    image_folder(Path("DIR"), each=24)
    arrays = {}
    for split, first, classes in (("train", 0, 64), ("test", 64, 4)):
        arrays[f"{split}_images"] = random.integers(256, size=(2 * classes, 16, 16), dtype=np.uint8)
        arrays[f"{split}_labels"] = first + np.arange(2 * classes) // 2
    np.savez("FILE.npz", **arrays)
    publish()
    for name, target in (
        ("bert", data / "bert"),
        ("QUESTIONS", data / "questions.csv"),
        ("examples", ROOT / "examples"),
    ):
        Path(name + target.suffix).symlink_to(target)

    def follow(page):
        lines = commands(page)
        for line in lines:
            line = [re.sub(r"=QUESTIONS$", r"\g<0>.csv", re.sub(r"=FILE$", r"\g<0>.npz", word)) for word in line]
            assert main(shrunk(*line)) == 0, line
        assert lines

    return follow


@pytest.mark.parametrize("page", ["README.md", "training.md", "methods.md"])
def test_the_commands_run(desk, page):
    desk(page)


def test_the_tutorial_leaves_the_files_that_it_names(desk, monkeypatch):
    monkeypatch.setattr("moco.studies.report.page.plots", lambda study: plots(study) if len(study.arms) == 3 else [])
    Path("study.yaml").write_text(*blocks("tutorial.md", "yaml"))
    desk("tutorial.md")
    named = re.findall(r"`((?:figures/|results\.)[\w.]+)`", PAGES["tutorial.md"].read_text())
    assert len(named) == 4 and all(Path("sweeps/size", name).stat().st_size for name in named)
    assert "From the count of negatives" in Path("sweeps/controls/ablation.txt").read_text()


def test_adapting_starts_from_the_baseline_and_ends_in_a_search(desk):
    desk("adapt.md")
    assert RunFolder("runs/adapted").summary()["knn_untrained"] == RunFolder("runs/published").summary()["knn"]
    assert all(Path(name).stat().st_size for name in ("preview.png", "comparison/report.html", "encoder.safetensors"))
    with open("matches.csv", encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 72 * 10


def test_sweeps_and_the_sweep_file(desk, capsys):
    desk("sweeps.md")
    Path("search.yaml").write_text(*blocks("sweeps.md", "yaml"))
    capsys.readouterr()
    assert main(["sweep", "search.yaml", "--dry-run"]) == 0
    assert capsys.readouterr().out.count("waiting") == yaml.safe_load(Path("search.yaml").read_text())["run_cap"]


def test_scoring_exporting_and_searching(desk):
    run("data.name=folder data.root=DIR model.backbone=resnet18 train.steps=1 out=RUN")
    assert main(shrunk("sweep", "fashion", "out=SWEEP")) == 0
    desk("evaluation.md")
    exec(*examples("evaluation.md"), scope := {})
    assert scope["model"].conv1.weight.equal(scope["backbone"].conv1.weight)


def test_a_retriever_loads_into_sentence_transformers(desk):
    desk("retrieval.md")
    exec(*examples("retrieval.md"), scope := {})
    assert scope["scores"].shape == (1, 2)


def test_the_python_examples_run_and_their_parts_train(desk):
    trainer, queue, bucket, backbone, *parts = examples("python.md")
    scopes = {}, {}, {}
    for example, scope in zip((trainer, queue, bucket), scopes):
        exec(example, scope)
    assert scopes[0]["run"].summary["knn"] > 80 and scopes[1]["loss"] > 0
    assert scopes[2]["measures"]["age"] == 2.5 and 0 < scopes[2]["measures"]["drift"] < 0.01

    Path("my_parts.py").write_text(backbone)
    desk("python.md")
    for example in parts:
        exec(example, {})
    run("model.backbone=convnet1d data.name=tones method.name=align_uniform train.steps=30 out=method")
    rows = RunFolder("method").rows()
    assert rows[-1]["loss"] < rows[0]["loss"] - 1 and "view_distance" in rows[-1]
    summary = run("model.backbone=tiny method.loss=hinge refresh.policy=at_random method.momentum=1")
    assert summary["refresh_samples"] == 5 * 16 and summary["drift"] < 1e-6


def test_every_shipped_study_is_in_the_manual_and_starts(desk):
    assert set(recipes.names(recipes.STUDIES)) <= {line[1] for line in commands("measurements.md")}
    image_folder(Path("DIR"), splits=["train"], each=100)  # for a batch of 256
    desk("measurements.md")


def test_the_map_is_drawn_from_its_sweeps(desk, capsys):
    assert (
        main(["sweep", "map_labels", "data.root=FILE.npz", "train.steps=8", "seed=0", "queue.size=256", "out=map"]) == 0
    )
    small, large = store_map.read_panels([Path("map")])
    with open("map/results.csv", encoding="utf-8-sig") as file:
        scores = {row["variant"]: float(row["recall_at_1"]) for row in csv.DictReader(file)}
    assert (small.batch, large.batch, small.sizes) == (16, 128, [256])
    assert small.cost(256) == pytest.approx(scores["method.momentum=0.99"] - scores["refresh.policy=none"])
    store_map.figure([small, large], Path("map.svg"))
    store_map.print_scores([small, large])
    assert "FILE, labels, batch 128" in capsys.readouterr().out and "Transport" in Path("map.svg").read_text()


def test_the_commands_that_need_a_gpu_are_accepted():
    Path("DIR").mkdir()
    lines = re.findall(r"(?:moco train|slurm\.sh) (.+)", "".join(blocks("gpu.md", "sh")))
    for recipe, *rest in map(str.split, lines):
        check_launch(recipes.load(recipe, from_words(rest)), 8)
    assert len(lines) == 3


@pytest.mark.parametrize("path", reference.PAGES, ids=lambda path: path.name)
def test_the_generated_pages_are_current(path):
    assert path.read_text() == reference.PAGES[path]()


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        for title in re.findall(r"^#+ (.+)", page.read_text(), re.M)
    }


@pytest.mark.parametrize("page", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_docs_name_real_settings_files_and_headings(page):
    text, sections = page.read_text(), "|".join({key.partition(".")[0] for key in FIELDS if "." in key})
    assert set(re.findall(rf"(?<![\w./])((?:{sections})\.\w+)=", text)) <= FIELDS.keys()
    for file, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not heading or heading in anchors(target)), (file, heading)
