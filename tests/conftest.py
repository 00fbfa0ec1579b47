import gc
import logging
import os
from unittest.mock import MagicMock

import pytest
import torch

from moco.system.device import unusable_gpu

os.environ.update(
    WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
)
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
if unusable_gpu():  # the tests then run on the CPU, here and in child processes
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
torch.set_num_threads(1)  # the same in child processes, so that results can be compared bit for bit


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all that the tests have imported


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their objects as leaked at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)
    log = logging.getLogger("moco")
    log.handlers, log.propagate = [], True


@pytest.fixture
def trials_here(monkeypatch):
    """A sweep trains in this process, which saves importing torch for each trial."""
    from moco.runs.train import train
    from moco.studies.sweep import launch

    def start(trial, *_):
        trial.folder.path.mkdir(parents=True, exist_ok=True)
        trial.folder.log_file.touch()
        train(trial.config)
        return MagicMock(poll=lambda: 0)

    monkeypatch.setattr(launch, "_start", start)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    from tests.fixtures import make_everything

    return make_everything(tmp_path_factory.mktemp("data"))
