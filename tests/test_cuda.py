"""Everything that needs a GPU. `tools/test -m cuda` runs it all."""

import gc
from copy import deepcopy
from pathlib import Path

import pytest
import torch

from moco import FeatureBucket, info_nce
from moco.commands.main import main
from moco.runs.folder import RunFolder
from tests.data.test_on_gpu import check_photographs, check_the_crop_kernel
from tests.distributed.launch import torchrun
from tests.fixtures import RECIPES, recipe_words
from tests.helpers import finish, image_folder, refused, run, take_steps, trainer, words
from tests.losses.test_infonce import assert_matches_textbook, problem
from tests.methods.cases import CASES
from tests.test_kernels import check_a_long_group_far_from_zero, check_kernels
from tests.training.test_capture import CAPTURED, LONG, steps_of

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda", 0)
ON_GPU = "train.device=cuda train.lr=0.003"


@pytest.fixture(autouse=True)
def nothing_falls_back(caplog):
    yield
    said = " ".join(record.getMessage() for record in caplog.get_records("call"))
    assert "kernel is not used" not in said and "runs uncompiled" not in said


def losses(name):
    return [row["loss"] for row in RunFolder(name).rows() if "loss" in row]


def test_the_kernels_match_float64():
    check_kernels(GPU)
    check_a_long_group_far_from_zero(GPU)
    check_the_crop_kernel(GPU)


@pytest.mark.parametrize("dim", [128, 300, 1100])
def test_the_loss_matches_the_textbook(dim):
    torch.set_float32_matmul_precision("highest")
    tensors, options = problem(256, 70_000, dim, torch.float32, "cuda")
    assert_matches_textbook(info_nce, tensors, 0.07, options, 1e-3)


@pytest.mark.parametrize("cache", ["none", "memory"])
def test_photographs_decoded_and_cropped_there_are_the_hosts(cache):
    check_photographs(GPU, cache)


def test_a_bucket_follows_its_owner_to_the_gpu():
    owner = torch.nn.Sequential(FeatureBucket(8, 2)).to(GPU)
    owner[0].add(torch.ones(3, 2, device=GPU), [4, 5, 6], 0)
    assert owner[0].ids.is_cuda and owner.cpu()[0].ids.tolist() == [4, 5, 6]


@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gives_the_losses_of_a_cpu(name):
    run(CASES[name], ON_GPU, "out=gpu")
    run(CASES[name], ON_GPU, "train.device=cpu out=cpu")
    assert losses("gpu") == pytest.approx(losses("cpu"), rel=5e-3)


@pytest.mark.parametrize("name", CAPTURED)
def test_replays_give_the_losses_of_eager_steps(name):
    """From a shared state, since a GPU's sums differ in their last bits and training amplifies that."""
    image_folder(Path("images"))
    replayed, eager = (trainer(LONG, CAPTURED[name], f"train.graph={on}", device=GPU) for on in (True, False))
    steps_of(replayed, range(30))
    eager.learner.load_state_dict(deepcopy(replayed.learner.state_dict()))
    found, expected = ([row["loss"] for row in steps_of(built, range(30, 36))] for built in (replayed, eager))
    assert replayed.captured and found == pytest.approx(expected, rel=2e-2)


@pytest.mark.parametrize("name", RECIPES)
def test_other_kinds_of_data(name, data):
    assert run(recipe_words(name, data), "train.device=cuda")["device"] == torch.cuda.get_device_name()


@pytest.mark.parametrize("case", ["train.precision=auto", "train.precision=fp16", "train.compile=true"])
def test_the_demo_learns_and_can_be_evaluated(case):
    assert main(["train", "out=run", case]) == main(["eval", "run"]) == 0
    summary = RunFolder("run").summary()
    assert summary["captured"] and summary["knn"] > summary["knn_untrained"] + 2


@pytest.mark.parametrize("name", ["moco", "fp16", "oldest", "streamed", "fast"])
def test_the_host_does_not_wait_between_logged_steps(name):
    image_folder(Path("images"))
    learner = trainer(LONG, CAPTURED[name], device=GPU).learner
    try:
        for plan in learner.plans(range(30)):
            plan.logged = False
            torch.cuda.set_sync_debug_mode("error" if plan.step >= 24 else "default")
            outcome = learner.step(plan)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert outcome.loss.isfinite() and learner.capture.replays


def test_a_step_that_reads_a_value_back_goes_on_eagerly(caplog):
    built = trainer(LONG, device=GPU)
    built.learner.method.register_forward_hook(lambda method, inputs, outcome: print(outcome.loss.item()))
    assert len(take_steps(built, 10)) == 10 and not built.captured and "waits for the GPU" in caplog.text


@pytest.mark.parametrize("ranks", [1, 2])
def test_replays_over_nccl(ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    case = "refresh.policy=transport eval.metrics=knn train.steps=12 staleness.every=0 train.graph=true"
    finish(torchrun(ranks, "-m", "moco", "train", *words(ON_GPU, case, "out=nccl")))
    run(ON_GPU, case, "out=plain")
    assert RunFolder("nccl").summary()["captured"] and losses("nccl") == pytest.approx(losses("plain"), rel=2e-2)


def test_the_default_recipe_fits_its_minutes_and_fine_tunes():
    image_folder(Path("images"), each=200, size=(32, 32))
    scored = ["eval.metrics=[knn,finetune]", "eval.finetune_epochs=1", "eval.during=0"]
    assert main(["train", "folder", "data.root=images", "train.minutes=0.5", *scored, "out=run"]) == 0
    summary, settings = RunFolder("run").summary(), RunFolder("run").config()
    assert summary["captured"] and summary["finetune"] > 90 and settings.train.optimizer == "muon"


def test_a_card_with_room_for_one_step_trains_eagerly_and_one_without_names_a_micro_batch(capsys):
    image_folder(Path("images"), each=100)
    large = "data.name=folder data.root=images data.limit=null data.size=224 model.backbone=resnet50"
    case = [ON_GPU, large, "train.batch_size=128 train.precision=auto train.steps=8 queue.init=random"]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    needed = 1e6 * run(*case, "train.graph=false out=eager")["peak_memory_mb"]
    whole = torch.cuda.get_device_properties(GPU).total_memory
    try:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(1.0, 1.5 * needed / whole))
        assert not run(*case, "out=tight")["captured"]
        gc.collect()
        torch.cuda.set_per_process_memory_fraction(0.5 * needed / whole)
        assert "Add train.micro_batch=" in refused(capsys, "train", *words(*case, "out=small"))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
