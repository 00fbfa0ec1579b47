"""Time to accuracy on CIFAR-10's validation split: whole runs, one after another, each in a process of its own."""

import time
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import torch
from joblib import cpu_count

from moco.data.order import Order
from moco.evaluation.evaluator import Evaluator
from moco.models.encoder import Encoder, Tower
from moco.runs.folder import RunFolder
from moco.runs.opening import build_source
from moco.runs.train import train
from moco.studies.report.charts import STYLE, Chart, pen_for
from moco.system.seeding import seeded
from moco.training.schedule import learning_rate
from tools.benchmarks import baselines
from tools.benchmarks.cases import Lines
from tools.benchmarks.ours import settings
from tools.benchmarks.race import Pace, race

Curve = list[tuple[float, float]]  # seconds of training, without evaluation, and kNN
PLOT = Path("runs/time_to_accuracy.svg")
_SCORED = ["data.held_out=validation", "eval.during=7", "wandb.mode=disabled"]


def ours(words: list[str], device: torch.device) -> Curve:
    train(config := settings([*words, f"train.device={device}"], device))
    return [(row.get("train_seconds", 0.0), row["knn"]) for row in RunFolder(config.out).rows() if "knn" in row]


def theirs(words: list[str], workers: int, device: torch.device) -> Curve:
    """With the same settings, schedule and scoring."""
    config = settings(words, device)
    source: Any = build_source(config, device)
    with seeded(config.seed):
        step, backbone = baselines.example(config, build_source(config, torch.device("cpu")), workers, device)
    order = Order([np.arange(source.size)], config.train.batch_size, config.seed, config.train.epochs)
    evaluator, curve, seconds, done = Evaluator(config, source, device), [], 0.0, 0
    for stop in sorted(evaluator.steps(order)):
        began = time.perf_counter()
        for number in range(done, stop):
            step(learning_rate(config.train, order.stage(number), number))
        seconds, done = seconds + time.perf_counter() - began, stop
        encoder = Encoder([Tower(deepcopy(backbone), torch.nn.Identity())], 0, config.group_size).to(device)
        curve.append((seconds, evaluator(encoder, stop)["knn"]))
    return curve


def time_to(curve: Curve, level: float) -> float | None:
    """At the first evaluation that reaches it."""
    return next((seconds for seconds, score in curve if score >= level), None)


def draw(curves: dict[str, Curve], level: float) -> bytes:
    with mpl.rc_context(STYLE):
        chart = Chart()
        for index, (name, curve) in enumerate(curves.items()):
            chart.axes.plot(*zip(*curve[1:]), label=name, **pen_for(index))
        chart.axes.axhline(level, color="grey", linestyle=":", linewidth=0.8)
        chart.axes.set(xlabel="Seconds of training", ylabel="kNN accuracy (%)", xscale="log")
        chart.axes.xaxis.set_major_formatter("{x:g}")
        return chart.finished().render("svg")


def accuracy(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    plain, fast = ([f"recipe=cifar10_{name}", *_SCORED, f"out={scratch / name}", *extra] for name in ("plain", "fast"))
    counts = sorted({0, 1, min(16, cpu_count())})
    tried = {str(count): partial(baselines.training, plain, count, pace.device) for count in counts}
    laps = race(tried, Pace(pace.device, 2, pace.seconds), lead_in=2 * counts[-1] + 1)
    workers = max(counts, key=lambda count: laps[str(count)].rate)
    runs = {
        "cifar10_fast": partial(ours, fast),
        "cifar10_plain": partial(ours, plain),
        f"{baselines.NAME}, {workers} workers": partial(theirs, plain, workers),
    }
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        curves = {name: pool.submit(run, pace.device).result() for name, run in runs.items()}
    level = curves["cifar10_plain"][-1][1]
    for name, curve in curves.items():
        reached = "never" if (seconds := time_to(curve, level)) is None else f"after {seconds:.0f} s"
        yield name, f"{curve[-1][1]:.1f}% in {curve[-1][0]:.0f} s; {level:.1f}% {reached}"
    PLOT.parent.mkdir(exist_ok=True)
    PLOT.write_bytes(draw(curves, level))
    yield "The plot", str(PLOT)
