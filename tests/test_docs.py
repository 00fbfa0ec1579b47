"""The manual's examples run, and what it names exists."""

import re
import shlex
from pathlib import Path

import pytest

from moco.commands.main import main
from moco.config import recipes, registry
from moco.config.parse import FIELDS, from_words
from moco.config.rules import check_launch
from moco.runs.folder import RunFolder
from tests.helpers import ROOT, image_folder, run
from tools import settings_doc

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def test_the_library_examples_run():
    first, second = scopes = {}, {}
    for example, scope in zip(examples("library.md"), scopes, strict=True):
        exec(example, scope)
    assert first["loss"] > 0 and second["measures"]["age"] == 2.5 and 0 < second["measures"]["drift"] < 0.01


def test_the_export_examples_run():
    image_folder(Path("images"))
    run("data.name=folder data.root=images model.backbone=resnet18 train.steps=1 out=run")
    main(["export", "run", "encoder.safetensors"])
    exec("\n".join(examples("evaluation.md")), scope := {})
    assert scope["model"].conv1.weight.equal(scope["backbone"].conv1.weight)


def test_the_examples_of_new_parts_train(monkeypatch):
    monkeypatch.setattr(registry, "_PARTS", dict(registry._PARTS))
    for example in examples("extending.md"):
        exec(example, {})
    tones = "model.backbone=convnet1d data.name=tones"
    run(tones, "method.name=align_uniform train.steps=30 out=method")
    rows = RunFolder("method").rows()
    assert rows[-1]["loss"] < rows[0]["loss"] - 1 and "view_distance" in rows[-1]
    summary = run("model.backbone=tiny method.loss=hinge refresh.policy=at_random method.momentum=1")
    assert summary["refresh_samples"] == 5 * 16 and summary["drift"] < 1e-6


def commands():
    """Each `moco train` or `moco sweep` that is given whole, in a block or inline. The tutorial has its own test."""
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", "")
    found = {
        shlex.join(shlex.split(line, comments=True)) for line in re.findall(r"moco ((?:train|sweep) [^`'\n]+)", text)
    }
    return sorted(
        line for line in found if not re.search(r"RECIPE|SWEEP|--plugin|--help|FOLDER|RUN|flowers.yaml|…|\$", line)
    )


@pytest.mark.parametrize("line", commands())
def test_the_documented_commands_are_accepted(line):
    Path("DIR").mkdir()
    Path("FILE").touch()
    command, recipe, *rest = shlex.split(line)
    if command == "sweep":
        assert main([command, recipe, *rest, "--dry-run"]) == 0
    else:
        check_launch(config := recipes.load(recipe, from_words(rest)), 1)
        assert Path(config.out).name.startswith(recipe)


def test_every_shipped_study_is_published():
    published = re.findall(r"`moco sweep (\w+)", "".join(page.read_text() for page in PAGES))
    assert set(recipes.names(recipes.STUDIES)) <= set(published)


def test_the_settings_page_is_current():
    assert settings_doc.PAGE.read_text() == settings_doc.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_name_real_settings_and_files(page):
    text, sections = page.read_text(), "|".join({key.partition(".")[0] for key in FIELDS if "." in key})
    assert set(re.findall(rf"(?<![\w./])((?:{sections})\.\w+)=", text)) <= FIELDS.keys()
    assert all((page.parent / link).exists() for link in re.findall(r"\]\(([^)#:]+)[)#]", text))
