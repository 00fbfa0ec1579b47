"""What is compiled must be one graph, and compute the same. Code generation is left to the benchmark."""

from functools import partial

import pytest
import torch

from moco.methods.batch import Batch
from moco.runs.build import _compiles
from tests.data.test_augment import EVERYTHING
from tests.helpers import take_steps, trainer, uploaded_inputs
from tests.recording import take_gpu_path
from tests.training.test_capture import CAPTURED

compile_with = partial(torch.compile, fullgraph=True)


@pytest.fixture(autouse=True)
def gpu_path(monkeypatch):
    take_gpu_path(monkeypatch.setattr, graphs=False)
    torch.compiler.reset()


def test_compiled_encoders_and_augmentation_train_alike(monkeypatch, data, caplog):
    monkeypatch.setattr(torch, "compile", partial(compile_with, backend="aot_eager"))
    augment = " ".join(f"augment.{name}={value}".replace(" ", "") for name, value in EVERYTHING)
    case = f"data.name=folder data.root={data}/captions queue.size=32 train.lr=0.003 refresh.policy=transport"
    plain, compiled = (trainer(case, augment, f"train.compile={on}") for on in (False, True))
    for expected, row in zip(take_steps(plain, 2), take_steps(compiled, 2)):
        assert row["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    torch.testing.assert_close(*(dict(built.learner.method.named_buffers()) for built in (plain, compiled)))
    assert compiled.learner.make.fast and compiled.learner.method.encoder.run.fast and "failed" not in caplog.text


def test_a_compiler_that_fails_is_named_and_passed_over(monkeypatch, caplog):
    def broken(graph, inputs):
        raise OSError("no C compiler")

    monkeypatch.setattr(torch, "compile", partial(compile_with, backend=broken))
    plain, compiled = (take_steps(trainer(f"train.compile={on}"), 2)[-1]["loss"] for on in (False, True))
    assert plain == compiled and "Compiling the encoder failed" in caplog.text


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in CAPTURED
        if not any(word in name for word in ("filling", "streamed", "fp16", "continual", "pieces"))
    ],
)
def test_a_logged_step_traces_with_no_graph_break(name):
    """All but the backward pass and the optimiser, which the recordings cover."""
    learner = (built := trainer(CAPTURED[name], "staleness.every=0")).learner
    take_steps(built, 2)
    plan, method = next(learner.plans(range(2, 3))), learner.method
    inputs = uploaded_inputs(learner, plan)

    def step(inputs):
        batch = Batch.assemble(plan, inputs, learner.make)
        outcome = learner.forward(batch)
        method.after_step(batch, outcome)
        return outcome.loss

    assert compile_with(step, backend="eager")(inputs).isfinite()


def test_only_a_long_run_on_a_gpu_is_compiled_unasked():
    from tests.helpers import config

    planner = trainer("train.steps=9000000").learner.planner
    assert not _compiles(config(), planner, 0)
    planner.device = torch.device("cuda")
    assert _compiles(config(), planner, 0) and not _compiles(config(), planner, 8_900_000)
