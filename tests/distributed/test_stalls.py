"""No fault on one rank leaves the others waiting."""

import re
import signal

import pytest
import torch.distributed as dist

from moco.distributed import job
from moco.distributed.watchdog import Watchdog
from moco.errors import MocoError
from moco.runs import checkpoint
from moco.runs.folder import RunFolder
from tests.distributed.launch import bare_ranks
from tests.helpers import finish, run, wait_until, words

CASE = "train.steps=12 train.checkpoint_every=5 staleness.every=0 queue.init=random train.lr=0.003 out=run"


def with_fault(fault, *layers, faulty=1):
    return bare_ranks(
        2, "-m", "tests.distributed.faulty", "train", *words(CASE, *layers), FAULT=fault, FAULTY=str(faulty)
    )


def test_a_rank_that_stalls_is_named_with_its_step_and_the_same_command_resumes():
    for rank in with_fault("stall", "train.deadline_minutes=0.1"):
        assert "rank 1 made no progress for 0.1 minutes while taking step 8" in finish(rank, 1)
    assert checkpoint.load(RunFolder("run").checkpoint)["step"] == 5
    assert run(CASE)["steps"] == 12


def test_a_frozen_rank_zero_takes_the_store_with_it_and_is_still_named():
    first, second = with_fault("none", "train.deadline_minutes=0.1 train.steps=100000")
    wait_until(lambda: RunFolder("run").rows(), first)
    first.send_signal(signal.SIGSTOP)
    try:
        assert "rank 0, made no progress for 0.1 minutes while taking step" in finish(second, 1)
    finally:
        first.kill()
        finish(first, -9)


def test_ranks_that_all_wait_in_a_replay_blame_none():
    store = dist.HashStore()
    for rank in range(4):
        store.set(f"progress/{rank}", "70")
    assert "all 4 ranks made no progress for 10 minutes while taking step 9" in Watchdog(store, 2, 4)._diagnose(
        "taking step 9", 600
    )


@pytest.mark.parametrize("fault", ["recording", "memory"])
def test_when_one_rank_cannot_record_all_go_on_eagerly(fault):
    first, second = map(finish, with_fault(fault))
    assert "runs eagerly, not as a CUDA graph: it failed on another rank" in first and "NCCL_GRAPH_REGISTER 0" in second
    assert "drifted apart" not in first
    assert RunFolder("run").summary()["steps"] == 12 and not RunFolder("run").summary()["captured"]


def test_a_rank_without_a_gpu_among_ranks_with_one_stops_all():
    for rank in with_fault("gpu", faulty=0):
        assert "Rank 1 has no GPU, and rank 0 has one" in finish(rank, 1)


def test_a_rank_that_never_joins_is_named(monkeypatch):
    monkeypatch.setattr(job, "_JOINING", 0.1)
    store = dist.HashStore()
    store.set("moco/1/rank/1", "")
    with pytest.raises(MocoError, match="Rank 2 has not joined"):
        job._attempt(store, 0, 3)


def test_weights_that_drift_apart_are_found_at_the_checkpoint_and_made_equal():
    first, second = map(finish, with_fault("drift"))
    assert len(set(re.findall(r"checksum (\S+)", first + second))) == 1
    assert first.count("weights have drifted apart") == 1
