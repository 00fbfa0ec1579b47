"""This product's side of each benchmark."""

import itertools
import logging
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moco.system.device
from moco import info_nce
from moco.config import recipes
from moco.config.parse import from_words
from moco.config.schema import Config
from moco.data.inputs import Inputs
from moco.data.order import Order
from moco.data.plan import Planner
from moco.distributed.job import Job
from moco.runs.build import build_trainer, with_precision
from moco.runs.opening import build_source
from moco.system.device import tune_process
from moco.training.step import Learner
from tools.benchmarks.race import Work

Problem = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def settings(words: list[str], device: torch.device) -> Config:
    """Of words for one setting, the last counts."""
    given = {key: value for word in words for key, value in from_words([word]).items()}
    return with_precision(recipes.load(None, given), device)


def _learner(words: list[str], device: torch.device) -> tuple[Config, Learner]:
    """With the queue full from the start."""
    logging.getLogger("moco").addFilter(lambda record: not str(record.msg).startswith("queue.size"))
    config = settings([*words, "queue.init=random", "train.steps=1000000"], device)
    tune_process(device, config.train.precision)
    learner = build_trainer(config, device, Job()).learner
    if config.refresh.policy != "none":  # real entries in every slot, so that a refresh has the whole queue to move
        bucket, size = learner.method.store.bucket, config.train.batch_size
        for origin, keys in enumerate(bucket.negatives.clone().split(size)):
            bucket.add(keys, np.arange(len(keys)), origin, encoded=-1)
    return config, learner


def training(words: list[str], device: torch.device) -> Work:
    """Whole steps as in a run, with its logging and measuring, once the dense early measurements are past."""
    config, learner = _learner(words, device)
    plans = learner.plans(range(1000, 1_000_000))

    def step() -> None:
        plan = next(plans)
        plan.logged = (plan.step + 1) % config.train.log_every == 0 or learner.method.measures(plan.step)
        outcome = learner.step(plan)
        if plan.logged:
            learner.read(outcome)

    for _ in range(60 if learner.capture.graphs else 0):  # until the logged step has its graph too
        step()
    if learner.capture.graphs is None and device.type == "cuda" and config.train.graph:
        print(f"Not captured: {' '.join(words)}", flush=True)
    return step, config.train.batch_size


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(str(operator))
        return operator(*args, **(kwargs or {}))


def counts(words: list[str]) -> tuple[int, int]:
    """Of a plain step on the GPU path, taken on the CPU: its operators, views included, and its tensors of host data.

    Those are tensors made from arrays, and buffers that the host fills.
    """
    cpu = torch.device("cpu")
    with patch.object(moco.system.device, "GPU_PATH", {"cpu"}):
        _, learner = _learner([*words, "train.compile=false"], cpu)
        plans = learner.plans(range(1000, 1_000_000))
        for _ in range(2):
            with (
                _Operators() as operators,
                patch.object(Inputs, "fill", autospec=True, side_effect=Inputs.fill) as fill,
            ):
                plan = next(plans)
                plan.logged = False
                learner.step(plan)
    made = sum("lift_fresh" in name for name in operators.names)
    return len(operators.names), made + fill.call_count + (not learner.planner.source.resident)


def views(words: list[str], device: torch.device) -> Work:
    """Nothing is fetched ahead."""
    config = settings(words, device)
    tune_process(device, config.train.precision)
    source, size = build_source(config, device), config.train.batch_size
    source.expect(1_000_000 * size)
    planner, steps = Planner(source, Order([np.arange(source.size)], size, 0, 1_000_000), device), itertools.count()

    def step() -> None:
        number = next(steps)
        source.views(planner.order.ids(number), {view: planner.seeds(number, view) for view in (0, 1)})

    return step, size


def loss_problem(count: int, device: torch.device) -> Problem:
    """Unit queries, keys and negatives at B=256, D=128, made without a second copy of the negatives."""
    tensors = [torch.randn(rows, 128, device=device) for rows in (256, 256, count)]
    queries, keys, negatives = (tensor.div_(tensor.norm(dim=1, keepdim=True)) for tensor in tensors)
    return queries.requires_grad_(), keys, negatives


def loss(count: int, device: torch.device) -> Work:
    """Forward and backward, with masking."""
    problem = loss_problem(count, device)
    ids, stored = (torch.randint(60_000, (rows,), device=device) for rows in (256, count))

    def step() -> None:
        with torch.autocast(device.type, enabled=device.type == "cuda"):  # half-precision operands, as in training
            value = info_nce(*problem, 0.2, ids=ids, negative_ids=stored)
        value.backward()

    return step, 1
