"""This product's side of each benchmark."""

import itertools
import logging
from collections.abc import Iterator

import torch
from moco.data.batches import Batch, Batches

from moco import info_nce
from moco.build import build_source, build_trainer, with_precision
from moco.config import recipes
from moco.config.parse import from_words
from moco.config.schema import Config
from moco.data.order import Order
from moco.device import tune_process
from moco.distributed.job import Job
from tools.benchmarks.race import Work

Problem = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def settings(words: list[str], device: torch.device) -> Config:
    return with_precision(recipes.load(None, from_words(words)), device)


def training(words: list[str], device: torch.device) -> Work:
    """Whole steps as in a run, with its logging and measuring, and the queue full from the start."""
    logging.getLogger("moco").addHandler(logging.NullHandler())
    config = settings([*words, "queue.init=random", "train.steps=1000000"], device)
    tune_process(device, config.train.precision)
    learner = build_trainer(config, device, Job()).learner
    method, batches = learner.method, learner.batches.stream(range(1_000_000), learner.method.view_count)

    def step() -> None:
        batch = next(batches)
        batch.logged = (batch.step + 1) % config.train.log_every == 0 or method.measures(batch.step)
        outcome = learner.step(batch)
        if batch.logged:
            learner.read(outcome)

    # Real entries in every slot, so that a refresh has the whole queue to move.
    bucket, first = method.store.bucket, learner.batches.request(0, 2)()
    if config.refresh.policy != "none":
        for origin, keys in enumerate(bucket.negatives.clone().split(len(first.ids))):
            bucket.add(keys, first.ids[: len(keys)], origin, encoded=-1)
    return step, config.train.batch_size


def views(words: list[str], device: torch.device) -> Work:
    config = settings(words, device)
    tune_process(device, config.train.precision)
    source, size = build_source(config, device), config.train.batch_size
    batches = Batches(source, Order([torch.arange(source.size).numpy()], size, 0, 1_000_000), device)
    stream: Iterator[Batch] = (batches.request(step, 2)() for step in itertools.count())  # nothing is fetched ahead
    return lambda: next(stream), size


def loss_problem(count: int, device: torch.device) -> Problem:
    """Unit queries, keys and negatives at B=256, D=128, made without a second copy of the negatives."""
    tensors = [torch.randn(rows, 128, device=device) for rows in (256, 256, count)]
    queries, keys, negatives = (tensor.div_(tensor.norm(dim=1, keepdim=True)) for tensor in tensors)
    return queries.requires_grad_(), keys, negatives


def loss(count: int, device: torch.device) -> Work:
    """Forward and backward, with masking."""
    problem = loss_problem(count, device)
    ids, stored = (torch.randint(60_000, (rows,), device=device) for rows in (256, count))
    return lambda: info_nce(*problem, 0.2, ids=ids, negative_ids=stored).backward(), 1
