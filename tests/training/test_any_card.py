"""What a GPU with little memory, an old driver or a fragile graph would meet, with stand-ins on a CPU."""

import itertools
import os
import shutil
import subprocess
import sys
import threading
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import moco
from moco.commands.main import main
from moco.config import registry
from moco.data.images.gpu import OnGpu
from moco.errors import MocoError
from moco.runs.folder import RunFolder
from moco.studies.sweep import command as sweep_command
from moco.system import device, gpus
from moco.training.capture import CudaGraphs
from tests.helpers import ROOT, assert_identical, image_folder, refused, run, take_steps, trainer, untimed, words
from tests.methods.test_resume import assert_same_run
from tests.recording import CpuGraphs, take_gpu_path

aten = torch.ops.aten
SMALL = "train.steps=16 train.batch_size=16 data.size=8 staleness.every=0 queue.init=random"


@pytest.mark.parametrize(("free", "captured"), [(24e9, False), (30e9, True)])
def test_a_graph_is_recorded_only_where_eager_steps_still_fit_beside_it(free, captured, monkeypatch, caplog):
    take_gpu_path(monkeypatch.setattr)
    monkeypatch.setattr(CpuGraphs, "memory", lambda self: (11e9, free))
    tried, eager = (trainer(SMALL, f"train.graph={graph}") for graph in ("auto", False))
    assert untimed(take_steps(tried, 8)) == untimed(take_steps(eager, 8))
    assert tried.captured == captured and ("needs 25.3 GB of memory, and 24.0 GB are free" in caplog.text) != captured


def test_a_second_graph_needs_no_second_pool(monkeypatch):
    take_gpu_path(monkeypatch.setattr)
    free = iter([30e9, 19e9])
    monkeypatch.setattr(CpuGraphs, "memory", lambda self: (11e9, next(free)))
    learner = trainer(SMALL).learner
    for plan in learner.plans(range(12)):
        plan.logged = plan.step % 2 == 0
        learner.step(plan)
    assert learner.capture.replays == 4 and next(free, None) is None


def test_a_recording_that_runs_out_of_memory_gives_its_pool_back(monkeypatch):
    def record(self, step):
        step()
        raise torch.OutOfMemoryError("CUDA out of memory")

    take_gpu_path(monkeypatch.setattr)
    monkeypatch.setattr(CpuGraphs, "record", record)
    monkeypatch.setattr(CpuGraphs, "release", release := MagicMock())
    tried, eager = (trainer(SMALL, f"train.graph={graph}") for graph in ("auto", False))
    assert untimed(take_steps(tried, 6)) == untimed(take_steps(eager, 6)) and release.call_count == 1
    assert_identical(*(untimed(built.learner.state_dict()) for built in (tried, eager)))


def test_an_eager_step_that_does_not_fit_beside_the_graphs_is_taken_again_without_them(monkeypatch, caplog):
    def eager_step(self, step):
        result = step()
        if next(turns) == 2:  # the one that a replay is compared with
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    take_gpu_path(monkeypatch.setattr)
    case, turns = f"{SMALL} train.checkpoint_every=2", itertools.count()
    run(case, "out=eager train.graph=false")
    monkeypatch.setattr(CpuGraphs, "run", eager_step)
    assert not run(case, "out=fallen")["captured"] and "resumes from its last checkpoint with eager" in caplog.text
    assert_same_run("eager", "fallen")


class Cramped(nn.Sequential):
    """A backbone on a card that holds the activations of so many samples."""

    def __init__(self, room):
        super().__init__(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.room = room

    def forward(self, inputs):
        if torch.is_grad_enabled() and len(inputs) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        return super().forward(inputs)


def test_a_step_that_does_not_fit_names_the_micro_batch_that_does(monkeypatch, capsys):
    monkeypatch.setattr(registry, "_PARTS", dict(registry._PARTS))
    moco.register("backbone", "cramped")(lambda *, room=20: Cramped(room))
    arguments = ["train", *words("model.backbone=cramped train.batch_size=64 out=run")]
    message = refused(capsys, *arguments)
    assert "Add train.micro_batch=16," in message and "Traceback" not in message
    assert main([*arguments, "train.micro_batch=16"]) == 0
    assert "No train.micro_batch fits" in refused(capsys, "train", *words("model.backbone=cramped cramped.room=4"))


class LargeCopies(TorchDispatchMode):
    """Those that CUDA makes by memcpy: over 1 MB, between dense tensors of one type and layout."""

    def __init__(self):
        super().__init__()
        self.found = []

    def _note(self, operator, target, source):
        dense = source.permute(np.argsort(source.stride())[::-1].tolist()).is_contiguous()
        strides = [[step for step, size in zip(one.stride(), one.shape) if size > 1] for one in (target, source)]
        alike = (target.dtype, target.shape, strides[0]) == (source.dtype, source.shape, strides[1])
        if dense and alike and source.nbytes > 1 << 20:
            self.found.append((str(operator), tuple(source.shape)))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "moco":  # look inside, at the path without Triton
            with self:
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **(kwargs or {}))
        result = operator(*args, **(kwargs or {}))
        if operator == aten.copy_.default:
            self._note(operator, *args[:2])
        elif operator in (aten.clone.default, aten._to_copy.default, aten.baddbmm.default, aten.addmm.default):
            self._note(operator, result, args[0])  # the last two copy their first argument into the result
        elif operator == aten._foreach_copy_.default:
            for pair in zip(*args[:2]):
                self._note(operator, *pair)
        return result


def test_the_count_of_large_copies_sees_them():
    large = torch.zeros(1024, 512)
    with LargeCopies() as copies:
        large.clone().copy_(large), large.half(), large.T.contiguous(), large[:8].clone()
    assert len(copies.found) == 2


@pytest.mark.parametrize("case", ["train.precision=fp32", "train.precision=fp16", "data.stream=true"])
def test_a_step_of_muon_without_triton_has_no_large_copy(case, monkeypatch):
    take_gpu_path(monkeypatch.setattr, graphs=False)
    image_folder(Path("images"), each=64, size=(32, 32))
    wide = "model.hidden=1024 model.dim=512 train.batch_size=128 model.bn_group=64 queue.size=1024 queue.init=random"
    learner = trainer("data.name=folder data.root=images train.optimizer=muon", wide, case)
    learner, plan = learner.learner, next(learner.learner.plans(range(1)))
    with LargeCopies() as copies:
        learner.step(plan)
    assert not copies.found


def test_the_crop_thread_takes_its_ranks_gpu_before_any_work(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "Stream", MagicMock())
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: chosen.append((threading.current_thread().name, gpu)))
    augmenter = MagicMock(device=torch.device("cuda", 3), channels=1)
    images = OnGpu(MagicMock(), augmenter, MagicMock(workers=1))
    assert images._thread.submit(lambda: list(chosen)).result() == [("crop_0", torch.device("cuda", 3))]


@pytest.mark.parametrize("forked", [True, False])
def test_a_failed_recording_joins_the_key_stream_before_it_ends(forked, monkeypatch):
    cuda = MagicMock(stream=lambda _: nullcontext(), is_current_stream_capturing=lambda: forked)
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(device, "_second_stream", lambda _: "the key stream")
    with pytest.raises(ZeroDivisionError):
        CudaGraphs(torch.device("cuda", 0)).record(lambda: 1 / 0)
    calls = [name.rpartition(".")[2] for name, *_ in cuda.mock_calls if "capture_" in name or "wait_stream" in name]
    assert calls == ["capture_begin", *(["wait_stream"] if forked else []), "capture_end"]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Puts an nvidia-smi on the path that lists this card."""

    def having(name, capability, driver, count=1):
        script = tmp_path / "bin/nvidia-smi"
        script.parent.mkdir(exist_ok=True)
        known = f'echo "GPU-$i, {capability}"' if capability else "exit 2"
        script.write_text(
            f'#!/bin/sh\nfor i in $(seq {count}); do case "$1" in\n*compute_cap*) {known};;\n'
            f'*) echo "GPU-$i, {name}, {driver}";;\nesac; done\n'
        )
        script.chmod(0o755)
        monkeypatch.setenv("PATH", f"{script.parent}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    if torch.cuda.is_available():
        pytest.skip("the machine has a GPU of its own")
    return having


@pytest.mark.parametrize(
    ("card", "remedy"),
    [
        (("Tesla V100-SXM2-32GB", 7.0, "580.65.06"), "whl/cu126"),
        (("Tesla T4", 7.5, "535.104.05"), "whl/cu126"),
        (("NVIDIA GeForce RTX 5090", 12.0, "570.86"), "Update the driver to 580"),
        (("Tesla T4", None, "470.82"), "Update the driver"),
        (("Tesla K80", 3.7, "470.82"), "No build of torch"),
        (("NVIDIA H100", 9.0, "580.65.06"), "should suit it"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_run(card, remedy, machine, capsys, monkeypatch):
    machine(*card)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    message = refused(capsys, "train", *words("train.device=auto"))
    assert card[0] in message and remedy in message and "train.device=cpu" in message
    assert device.choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.choose_device("auto").type == "cpu"


@pytest.mark.parametrize(("capability", "usable"), [((7, 0), False), ((7, 5), True), ((8, 9), True), ((13, 0), False)])
def test_a_card_that_the_driver_offers_needs_code_in_the_build(capability, usable, machine, monkeypatch):
    machine("A card", ".".join(map(str, capability)), "580.65.06")
    cuda = {"is_available": True, "device_count": 1, "get_device_capability": capability, "set_device": None}
    for name, result in (cuda | {"get_arch_list": ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
    with nullcontext() if usable else pytest.raises(MocoError, match="cannot use"):
        assert device.choose_device("auto").type == "cuda"


def test_the_builds_are_those_that_torch_releases():
    released = getattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", None) or pytest.skip("this torch does not list them")
    for build in gpus.BUILDS:
        codes = released[build.cuda]["x86_64"]
        assert build.capabilities[0] == min(codes) / 10 and int(build.capabilities[1]) == max(codes) // 10


@pytest.mark.parametrize(("capability", "index"), [(7.0, True), (9.0, False)])
def test_setup_takes_a_build_that_works_and_the_demo_runs_anyway(capability, index, machine):
    machine("A card", capability, "580.65.06")
    scripts = "tools/setup", "tools/demo", "moco/system/gpus.py"
    for name in (*scripts, "requirements.txt", "constraints.txt", "setup.py", ".python-version"):
        Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("copy", name))
    commands = {"pip": 'echo "$@" >> pip.log', "python": f'exec {sys.executable} "$@"'}
    for name, body in (commands | {"moco": f'exec {sys.executable} -m moco "$@"'}).items():
        (path := Path("copy/.venv/bin", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
    script = ["copy/tools/setup"] if not index else ["copy/tools/demo", *words("train.device=auto out=run")]
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}
    ended = subprocess.run(script, env=environment, capture_output=True, text=True, check=True)
    assert ("whl/cu126 torch torchvision" in Path("copy/pip.log").read_text()) == index
    assert ("--constraint" in Path("copy/pip.log").read_text()) != index
    assert ("runs on the CPU" in ended.stderr) == RunFolder("run").finished == index


@pytest.mark.parametrize(("cards", "graph"), [(1, False), (2, "auto")])
def test_trials_that_share_a_gpu_use_no_graph(cards, graph, machine, monkeypatch):
    machine("NVIDIA H100", 9.0, "580.65.06", cards)
    monkeypatch.setattr(sweep_command, "run_trials", launched := MagicMock(side_effect=MocoError("launched")))
    assert main(["sweep", "digits", "seed=0,1", "--jobs=2", "train.device=auto"]) == 1
    trials, slots = launched.call_args.args[:2]
    assert [trial.config.train.graph for trial in trials] == [graph] * 2
    assert len({slot["CUDA_VISIBLE_DEVICES"] for slot in slots}) == cards
