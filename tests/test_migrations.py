"""Runs of format 1, cut at step 3. `expected.jsonl` has the rows of the same run taken to its end by that release."""

import json
import shutil
from pathlib import Path

import pytest

from moco.commands.main import main
from moco.config import recipes
from moco.runs import checkpoint
from moco.runs.folder import RunFolder
from moco.system.formats import FORMAT
from tests.helpers import ROOT, refused, run, untimed


@pytest.mark.parametrize("saved", sorted((ROOT / "tests/migrations").iterdir()), ids=lambda path: path.name)
def test_a_run_of_format_1_goes_on_as_it_would_have(saved):
    shutil.copytree(saved, "run")
    assert main(["train", "run/config.yaml"]) == 0
    expected = [json.loads(line) for line in Path("run/expected.jsonl").read_text().splitlines()]
    for wanted, row in zip(untimed(expected), untimed(RunFolder("run").rows()), strict=True):
        assert {name: row[name] for name in wanted} == pytest.approx(wanted, rel=2e-3, abs=1e-5)
    assert checkpoint.read_tensors(Path("run/checkpoint.pt"))["format"] == FORMAT


def test_supcon_within_the_batch_had_no_key_encoder_and_keeps_its_folder():
    shutil.copytree(ROOT / "tests/migrations/supcon", "run")
    config = RunFolder("run").config()
    assert (config.method.momentum, config.method.symmetric, config.train.optimizer) == (0, False, "sgd")
    assert recipes.load("fashion_supcon", {}).out.endswith("fashion_supcon-cdd1538b")


def test_settings_of_a_later_format_are_refused(capsys):
    Path("config.yaml").write_text(f"format: {FORMAT + 1}")
    assert "Upgrade moco" in refused(capsys, "train", "config.yaml")


def test_a_checkpoint_with_overwritten_bytes_is_refused(capsys):
    run("out=run")
    with open("run/checkpoint.pt", "r+b") as file:
        file.seek(file.seek(0, 2) // 2)
        file.write(bytes(4096))
    assert "is damaged" in refused(capsys, "export", "run", "out.safetensors")
