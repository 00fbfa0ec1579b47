"""What the processes that we start are told."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.launcher.api import LaunchConfig

from moco.studies.sweep import launch
from moco.studies.sweep.grid import read_grid
from moco.studies.sweep.plan import plan
from tests.helpers import ROOT


def torchrun_waits(monkeypatch, environment):
    """The seconds from SIGTERM to SIGKILL, as torch reads them from this environment."""
    monkeypatch.setattr(os, "environ", environment)
    settings = LaunchConfig(1, 1, 1)
    if not hasattr(settings, "shutdown_timeout"):
        pytest.skip("this torchrun always waits 30 seconds")
    return settings.shutdown_timeout


SHOW = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


def trial_environment(monkeypatch):
    monkeypatch.setattr(launch, "_command", lambda trial, processes: SHOW)
    _, (trial,) = plan(read_grid(None, []), 1)
    launch.run_trials([trial], [{}], 1)
    return json.loads(trial.folder.log_file.read_text())


def test_under_slurm_workers_get_most_of_the_notice_to_save(monkeypatch, tmp_path):
    for name, body in {"srun": f'exec "{SHOW[0]}" -c "{SHOW[2]}"', "scontrol": "echo localhost"}.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "localhost"}
    script = ROOT / "tools/slurm.sh"
    shown = subprocess.check_output(script, env=slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    notice = int(re.search(r"--signal=B:USR1@(\d+)", script.read_text())[1])
    assert torchrun_waits(monkeypatch, json.loads(shown)) == notice - 30


def test_a_stopped_sweeps_workers_get_as_long(monkeypatch):
    assert torchrun_waits(monkeypatch, trial_environment(monkeypatch)) == 150


def test_trials_share_wandbs_group_and_tags_but_not_one_run_id(monkeypatch):
    for name in ("WANDB_RUN_ID", "WANDB_RUN_GROUP", "WANDB_TAGS"):
        monkeypatch.setenv(name, "theirs")
    environment = trial_environment(monkeypatch)
    assert "WANDB_RUN_ID" not in environment and environment["WANDB_TAGS"] == "theirs"
    groups = [plan(read_grid(None, given), 1)[1][0].config.wandb.group for given in ([], ["wandb.group=ours"])]
    assert groups == ["theirs", "ours"]
