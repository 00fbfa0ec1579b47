import os
import signal
from pathlib import Path

import pytest

from moco.runs import checkpoint
from moco.runs.folder import RunFolder
from tests.distributed.launch import bare_ranks, ranks_of, torchrun
from tests.helpers import finish, image_folder, run, wait_until, words
from tests.methods.test_resume import assert_same_run

LONG = "train.steps=40 train.checkpoint_every=5 train.lr=0.003 refresh.policy=transport"


def train(*layers):
    return ["-m", "moco", "train", *words(*layers)]


def test_a_killed_rank_is_survived_bit_for_bit_and_two_ranks_leave_one_wandb_run():
    finish(torchrun(2, *train(LONG, "out=whole wandb.mode=offline")))
    assert len(list(Path("whole/wandb").glob("offline-run-*"))) == 1
    agent = torchrun(2, "--max-restarts=1", *train(LONG, "out=cut"))
    wait_until(lambda: len(RunFolder("cut").rows()) >= 7, agent)
    os.kill(ranks_of(agent)[1], signal.SIGKILL)
    assert "Resuming at step" in finish(agent)
    assert_same_run("whole", "cut")


def test_sigterm_to_one_rank_saves_for_all_and_the_run_resumes_on_one_process():
    ranks, folder = bare_ranks(2, *train(LONG, "out=cut")), RunFolder("cut")
    wait_until(lambda: len(folder.rows()) >= 7, ranks[0])
    ranks[1].terminate()
    outputs = [finish(rank, 143) for rank in ranks]
    assert all(f"saved at step {checkpoint.load(folder.checkpoint)['step']}." in output for output in outputs)
    assert run(LONG, "out=cut")["processes"] == 1
    run(LONG, "out=whole")
    losses = [[row["loss"] for row in RunFolder(name).rows()] for name in ("cut", "whole")]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3)


def test_a_bad_file_on_one_rank_stops_all_with_its_name():
    bad = image_folder(Path("images"), each=32) / "train/red/3.png"
    bad.write_bytes(bad.read_bytes()[:100])
    for rank in bare_ranks(2, *train("data.name=folder data.root=images data.stream=true")):
        output = finish(rank, 1)
        assert "red/3.png cannot be read" in output and "Traceback" not in output


def test_divergence_stops_all_ranks_with_the_cause():
    assert all("diverged at step" in finish(rank, 1) for rank in bare_ranks(2, *train("train.lr=1e30")))


def test_a_rank_outlives_a_dead_one_only_to_say_so():
    first, second = bare_ranks(2, *train("train.steps=100000 out=run"))
    wait_until(lambda: RunFolder("run").rows(), first)
    second.kill()
    finish(second, -9)
    assert "lost another rank" in finish(first, 1)
