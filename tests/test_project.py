"""The tools, saved formats and the installed package."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from moco.commands.main import main
from moco.runs.folder import RunFolder
from tests.helpers import ROOT, finish, wait_until, words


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


def test_each_command_has_its_own_help_and_a_wrong_argument_is_named(capsys):
    assert main(["--version"]) == main(["sweep", "--help"]) == main([]) == 0
    assert re.search(r"moco \d.*--nproc N.*method.loss: info_nce", capsys.readouterr().out, re.S)
    mistakes = {"export run": "OUT.safetensors", "trian": "Did you mean train?", "export a b more": "more"}
    for wrong, message in mistakes.items():
        assert main(wrong.split()) == 2 and message in capsys.readouterr().err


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
