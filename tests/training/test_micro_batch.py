"""`train.micro_batch` against the whole batch: the loss, every gradient, and the state that a step leaves."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

from moco.errors import MocoError
from moco.runs.folder import RunFolder
from tests.distributed.launch import torchrun
from tests.fixtures import recipe_words
from tests.helpers import assert_identical, batch_at, finish, run, take_steps, trainer, untimed
from tests.methods.cases import CASES
from tests.recording import take_gpu_path

# Once rounding has moved the weights apart, a ReLU may open in one run alone.
SMALL = "data.size=8 train.lr=0 train.muon_lr=1e-30"
IMAGES = {name: case for name, case in CASES.items() if name not in ("moco_v3", "continual")} | {
    "moco_v3": "method.name=moco_v3 model.head_norm=true",
    "uneven": "train.batch_size=40",
}
OTHERS = ["simcse", "fewrel_descriptions", "clip", "eeg", "movielens"]


def steps(layers, count):
    """Rows, the gradients that the optimiser met at each step, and the state at the end."""
    built, gradients = trainer(*layers), []
    optimizer = built.learner.optimizer
    method = built.learner.method
    optimizer.inner.register_step_pre_hook(
        lambda *_: gradients.append(
            {name: p.grad.clone() for name, p in method.named_parameters() if p.grad is not None}
        )
    )
    rows = untimed(take_steps(built, count))
    return rows, gradients, {name: value for name, value in method.state_dict().items() if "extra" not in name}


def assert_as_whole(*layers, count=3, piece=16):
    whole, pieces = (steps((*layers, f"train.micro_batch={size}"), count) for size in (None, piece))
    assert [row["loss"] for row in pieces[0]] == pytest.approx([row["loss"] for row in whole[0]], rel=1e-5, abs=1e-6)
    assert max(float(gradient.abs().max()) for gradient in whole[1][-1].values()) > 1e-3
    torch.testing.assert_close(pieces[1:], whole[1:], atol=5e-5, rtol=1e-3)


@pytest.mark.parametrize("name", IMAGES)
def test_every_method_takes_the_steps_of_the_whole_batch(name):
    assert_as_whole(SMALL, IMAGES[name])


@pytest.mark.parametrize("name", OTHERS)
def test_so_does_every_kind_of_data_with_its_dropout(name, data):
    assert_as_whole(recipe_words(name, data), "train.lr=0", count=2, piece=8)


def test_a_head_may_normalise_over_the_whole_batch_and_views_may_ride_along(monkeypatch):
    vit = "model.backbone=test_vit data.size=16 train.lr=0"
    assert_as_whole(vit, CASES["moco_v3"], count=2, piece=5)
    take_gpu_path(monkeypatch.setattr, graphs=False)
    assert_as_whole(SMALL, CASES["oldest"], piece=24)


def test_no_pass_sees_more_than_a_piece_and_none_is_kept_for_the_backward_pass():
    built = trainer(SMALL, "train.micro_batch=8 refresh.policy=full eval.metrics=knn")
    method, seen, kept = built.learner.method, [], []
    for encoder in (method.encoder, method.key_encoder.encoder):
        encoder.tower(0).backbone.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    take_steps(built, 3)
    built.evaluator(method.encoder, 3)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.ndim) or tensor, lambda t: t):
        method(batch_at(built, 3))
    assert max(seen) == 8 and max(kept) <= 2


@pytest.mark.parametrize("case", ["train.micro_batch=12", "train.micro_batch=16 model.bn_group=null"])
def test_a_piece_that_would_cut_a_group_is_refused(case):
    with pytest.raises(MocoError, match=r"model\.bn_group"):
        trainer(case)


@pytest.mark.parametrize("case", ["", "method.name=simclr train.precision=fp16"])
def test_the_step_is_captured(case, monkeypatch):
    take_gpu_path(monkeypatch.setattr)
    layers = SMALL, case, "train.steps=12 train.batch_size=16 train.micro_batch=8 staleness.every=0 queue.size=16"
    layers += ("train.lr=0.003",)
    replayed, eager = (trainer(*layers, f"train.graph={graph}") for graph in (True, False))
    assert untimed(take_steps(replayed, 12)) == untimed(take_steps(eager, 12)) and replayed.learner.capture.replays > 4
    assert_identical(*(untimed(built.learner.state_dict()) for built in (replayed, eager)))


def test_two_processes_in_pieces_are_one_with_the_whole_batch():
    layers = [SMALL, CASES["simclr"].replace("lars", "sgd"), "train.steps=3"]
    Path("plan.json").write_text(json.dumps({"pieces": [*layers, "train.micro_batch=8"]}))
    finish(torchrun(2, "-m", "tests.distributed.worker", "plan.json"))
    run(*layers, "out=whole")
    first, second = (untimed(torch.load(f"pieces.rank{rank}.pt")) for rank in (0, 1))
    assert_identical(first, second)
    whole = torch.load(RunFolder("whole").checkpoint)
    for part in (first["method"], whole["method"]), (first["optimizer"]["state"], whole["optimizer"]["state"]):
        torch.testing.assert_close(*part, atol=5e-5, rtol=1e-3)


def test_the_replay_is_compiled_once(monkeypatch):
    graphs = []
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    compiled, plain = (steps((SMALL, f"train.micro_batch=8 train.compile={on}"), 2) for on in (True, False))
    torch.testing.assert_close(compiled[1:], plain[1:], atol=5e-5, rtol=1e-3)
    assert len(graphs) == 1
