"""Metric learning for equal CPU time, beside pytorch-metric-learning. See docs/measurements.md.

python -m tools.benchmarks.metric FILE --split val "pml loss=cosface lr=3e-3" "moco time=0.5"
"""

import argparse
import importlib
import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from moco.config.schema import Config
from moco.data.source import Source
from moco.evaluation.evaluator import Evaluator
from moco.models.backbones import feature_width
from moco.models.encoder import Encoder, Tower
from moco.runs.opening import training_source
from moco.runs.start import start_backbone
from moco.system.device import DTYPES, tune_process
from tools.benchmarks.clocked import CPU, Clock, compare, parse, rival_of, train_until
from tools.benchmarks.lightly_runs import warm_cosine
from tools.benchmarks.ours import settings

COLUMNS = {"Recall@1 (seeds)": ".1f", "MAP@R": ".1f", "Epochs": ".1f", "CPU seconds": ".0f"}


@dataclass(frozen=True)
class Rival:
    """The settings of pytorch-metric-learning's side. All others are that library's defaults."""

    loss: str = "cosface"  # a key of `_criterion`'s table
    batch: int = 128
    per_class: int = 0  # for MPerClassSampler; 0: a plain shuffle
    lr: float = 3e-3
    loss_lr: float = 0.1  # of class vectors
    weight_decay: float = 0.01
    scale: float = 16.0  # 1 / temperature
    margin: float = 0.1
    miner: bool = False
    memory: int = 0  # the size of a CrossBatchMemory
    memory_from: float = 0.0  # the share of the time before which the batch alone serves
    with_batch: bool = False  # add the loss within the batch to the memory's, as XBM does


def _criterion(rival: Rival, classes: int, width: int) -> tuple[nn.Module, Any]:
    """The loss, and its miner or None."""
    from pytorch_metric_learning import distances, losses, miners

    scale, margin, cosine = rival.scale, rival.margin, distances.CosineSimilarity()
    loss = {
        "cosface": lambda: losses.CosFaceLoss(classes, width, margin=margin, scale=scale),
        "arcface": lambda: losses.ArcFaceLoss(classes, width, margin=margin, scale=scale),
        "proxy_anchor": lambda: losses.ProxyAnchorLoss(classes, width, margin, scale),
        "supcon": lambda: losses.SupConLoss(1 / scale),
        "contrastive": lambda: losses.ContrastiveLoss(1, margin, distance=cosine),
        "multi_similarity": lambda: losses.MultiSimilarityLoss(beta=scale, base=margin),
        "triplet": lambda: losses.TripletMarginLoss(margin),
    }[rival.loss]()
    miner = miners.TripletMarginMiner(margin, "semihard") if rival.loss == "triplet" else miners.MultiSimilarityMiner()
    return loss, miner if rival.miner else None


def theirs(config: Config, source: Source, clock: Clock, words: list[str]) -> tuple[Encoder, int]:
    """It gets our backbone, precision, schedule and batched views, since the library has none of its own."""
    from pytorch_metric_learning.losses import CrossBatchMemory
    from pytorch_metric_learning.samplers import MPerClassSampler

    rival, labels, dtype = rival_of(Rival, words), np.asarray(source.labels), DTYPES[config.train.precision]
    backbone, random = start_backbone(config, source.inputs, 0, True), np.random.default_rng(config.seed)
    width = feature_width(backbone, source.inputs[0])
    if config.model.freeze_statistics:
        backbone.eval()
    loss, miner = _criterion(rival, int(labels.max()) + 1, width)
    memory = CrossBatchMemory(loss, width, rival.memory, miner) if rival.memory else None
    groups = [{"params": backbone.parameters()}, {"params": loss.parameters()}]
    optimizer = torch.optim.AdamW(groups, weight_decay=rival.weight_decay, fused=True)
    sampler = MPerClassSampler(labels, rival.per_class, rival.batch) if rival.per_class else None

    def some_batches() -> np.ndarray:
        ids = np.ravel(list(sampler)) if sampler else random.permutation(len(labels))
        return ids[: len(ids) // rival.batch * rival.batch].reshape(-1, rival.batch)

    met = 0
    for ids in itertools.chain.from_iterable(some_batches() for _ in itertools.count()):
        if (done := clock.progress()) == 1:
            break
        for group, peak in zip(optimizer.param_groups, (rival.lr, rival.loss_lr)):
            group["lr"] = warm_cosine(peak, done)
        (images,) = source.views(ids, {0: random.integers(1 << 62, size=len(ids)).astype(np.uint64)})
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            features, classes = backbone(images).float(), torch.from_numpy(labels[ids]).long()
        remembers = memory is not None and done >= rival.memory_from
        total = memory(features, classes) if remembers else 0
        if rival.with_batch or not remembers:
            total = total + loss(features, classes, miner(features, classes) if miner else None)
        total.backward()
        optimizer.step()
        optimizer.zero_grad()
        met += len(ids)
    return Encoder([Tower(backbone, nn.Identity())], width, config.group_size, dtype=dtype), met


def contend(shared: list[str], side: str, words: list[str], seed: int, seconds: float) -> list[float]:
    """The clock starts once the data is open, and covers making the network and training it."""
    config = settings([*shared, f"seed={seed}", "staleness.every=0", *(words if side == "moco" else [])], CPU)
    tune_process(CPU, config.train.precision)
    source = training_source(config, CPU)
    source.expect(100 * source.size)
    clock = Clock(seconds)
    encoder, met = train_until(config, clock, source) if side == "moco" else theirs(config, source, clock, words)
    spent, scores = clock.elapsed(), Evaluator(config, source, CPU)(encoder, 0)
    return [scores["recall_at_1"], scores["map_at_r"], met / source.size, spent]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", help="data.root: labelled images whose held-out classes are new")
    parser.add_argument("--settings", default="recipe=omniglot", help="for both sides: the recipe, data and views")
    options = parse(parser, ("moco", "pml"), seconds=60)
    split = "validation" if options.split == "val" else "test"
    shared = [*options.settings.split(), f"data.root={options.root}", f"data.held_out={split}", "data.workers=1"]
    for module in ("pytorch_metric_learning.losses", "moco.data.sources.images", "torch._dynamo"):
        importlib.import_module(module)
    compare(partial(contend, shared), options, COLUMNS)


if __name__ == "__main__":
    main()
