"""The tools, saved formats and the installed package."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from moco.commands.main import main
from moco.config import recipes
from moco.runs.folder import RunFolder
from tests.helpers import ROOT, finish, start, wait_until, words
from tools import check_imports


def test_the_import_check_sees_a_wrong_import():
    Path("moco/losses").mkdir(parents=True)
    Path("moco/losses/a.py").write_text("import moco.errors\nfrom moco.training import loop\nimport torch.distributed")
    assert [line.split(":")[1] for line in check_imports.violations(Path("moco"))] == ["2", "3"]


@pytest.mark.parametrize("saved", sorted((ROOT / "tests/formats").iterdir()), ids=lambda path: path.name)
def test_a_run_of_every_format_continues_with_its_stored_views_intact(saved):
    """Each was cut at step 3 with a frozen key encoder, so any change to its weights or replay shows as drift."""
    shutil.copytree(saved, "run")
    earlier = RunFolder("run").rows()
    for command in ("train run/config.yaml", "report run", "eval run eval.metrics=knn", "export run out.safetensors"):
        assert main(command.split()) == 0
    rows = RunFolder("run").rows()
    assert rows[: len(earlier)] == earlier and [row["step"] for row in rows] == list(range(7))
    assert rows[4]["age_max"] == 3 and rows[4]["drift"] < 1e-6


def test_a_wheel_finds_its_recipes_and_studies_outside_the_checkout(tmp_path):
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "tests", "docs", "*.egg-info"))
    finish(start("-c", "import os, setuptools.build_meta as b; os.chdir('source'); b.build_wheel('../dist')"))
    shutil.unpack_archive(next(Path("dist").glob("*.whl")), "site", "zip")
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])  # -S keeps the checkout out
    assert "15 trials" in finish(start("-S", "-m", "moco", "sweep", "queue_size", "--dry-run", PYTHONPATH=path))
    assert (
        recipes.names(Path("site/moco/recipes")) == recipes.names()
        and Path("site/moco/studies/report/page.css").exists()
    )


def test_the_slurm_script_saves_and_requeues_before_the_time_limit(tmp_path):
    commands = {
        "srun": f'echo $$ > pid; echo "$@" > srun.log; shift 7; exec {sys.executable} "$@"',
        "scontrol": 'echo "$@" >> scontrol.log; echo localhost',
        "scancel": 'kill -TERM "$(cat pid)"',
    }
    Path("bin").mkdir()
    for name, body in commands.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    slurm = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_JOB_NODELIST": "localhost",
        "PYTHONPATH": str(ROOT),
    }
    environment = os.environ | slurm | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    script = [ROOT / "tools/slurm.sh", *words("train.steps=100000 out=run")]
    job = subprocess.Popen(script, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    wait_until(lambda: RunFolder("run").rows(), job)
    job.send_signal(signal.SIGUSR1)
    assert "Stopped and saved" in finish(job) and Path("scontrol.log").read_text().endswith("requeue 7\n")
    assert Path("srun.log").read_text().startswith("torchrun --nnodes=2")
