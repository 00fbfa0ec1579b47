"""Everything that needs a GPU. `tools/test -m cuda` runs it all."""

from pathlib import Path

import pytest
import torch

from moco import info_nce
from moco.cli import main
from moco.tracking.folder import RunFolder
from tests.distributed.launch import torchrun
from tests.fixtures import RECIPES, recipe_words
from tests.helpers import finish, image_folder, run, take_steps, trainer, words
from tests.losses.test_infonce import assert_matches_textbook, check_kernel, problem
from tests.methods.cases import CASES

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda", 0)
ON_GPU = "train.device=cuda train.lr=0.003"


def losses(name):
    return [row["loss"] for row in RunFolder(name).rows() if "loss" in row]


@pytest.mark.parametrize("dim", [128, 300])
def test_the_loss_matches_the_textbook(dim):
    torch.set_float32_matmul_precision("highest")
    check_kernel("cuda")
    tensors, options = problem(256, 70_000, dim, torch.float32, "cuda")
    assert_matches_textbook(info_nce, tensors, 0.07, options, 1e-3)


@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gives_the_losses_of_a_cpu(name):
    run(CASES[name], ON_GPU, "out=gpu")
    run(CASES[name], ON_GPU, "train.device=cpu out=cpu")
    assert losses("gpu") == pytest.approx(losses("cpu"), rel=5e-3)


@pytest.mark.parametrize("name", RECIPES)
def test_other_kinds_of_data(name, data):
    assert run(recipe_words(name, data), "train.device=cuda")["device"] == torch.cuda.get_device_name()


@pytest.mark.parametrize(
    "case", ["train.precision=auto", "train.precision=fp16", "train.precision=auto train.compile=true"]
)
def test_the_demo_learns_and_can_be_evaluated(case):
    assert main(["train", "out=run", *case.split()]) == main(["eval", "run"]) == 0
    summary = RunFolder("run").summary()
    assert summary["knn"] > summary["knn_untrained"] + 2


@pytest.mark.parametrize(
    "case", ["", "train.precision=fp16", "refresh.policy=oldest", "data.name=folder data.root=images data.stream=true"]
)
def test_the_host_does_not_wait_between_logged_steps(case):
    image_folder(Path("images"))
    built = trainer("staleness.every=0 train.steps=20", case, device=GPU)
    take_steps(built, 4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in built.learner.batches.stream(range(4, 8), 2):
            batch.logged = False
            outcome = built.learner.step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert outcome.loss.isfinite()


def test_one_rank_over_nccl():
    case = "refresh.policy=transport eval.metrics=knn"
    finish(torchrun(1, "-m", "moco", "train", *words(ON_GPU, case, "out=nccl")))
    run(ON_GPU, case, "out=plain")
    assert losses("nccl") == pytest.approx(losses("plain"), rel=5e-3)
