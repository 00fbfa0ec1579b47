"""Accuracy against the time of training: the `folder` recipe beside lightly's MoCo and FastSiam.

See docs/measurements.md.
Each point is a whole run, with a schedule of its own. On a CPU each run has one core, and several run side by side.
"""

import json
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import matplotlib as mpl
import torch
from joblib import cpu_count

from moco.config.parse import amend
from moco.config.schema import Config
from moco.distributed.job import Job
from moco.errors import MocoError
from moco.evaluation.evaluator import Evaluator
from moco.runs.budget import applied, fit_to_time
from moco.runs.build import build_trainer
from moco.runs.opening import training_source
from moco.studies.report.charts import STYLE, Chart, pen_for
from moco.system.device import tune_process
from moco.system.files import write_text
from tools.benchmarks import baselines
from tools.benchmarks.lightly_runs import Rival, train_rival, training_images
from tools.benchmarks.ours import settings
from tools.benchmarks.race import Pace
from tools.benchmarks.stream import Lines

FOLDER = Path("runs/budget")
LADDER = (1, 4, 16, 64)  # times the shortest budget
OURS = "moco train folder"
Points = list[tuple[float, float]]  # for each budget, the seconds of training and kNN

# The best on validation, for colour images of up to 48 pixels, for grey ones, and for larger ones.
_MOCO = Rival("MoCo", batch=64, weight_decay=1e-5, temperature=0.15, jitter=0.5, head_norm=True)
_FAST_SIAM = Rival("FastSiam", batch=32, weight_decay=1e-4, hidden=256, dim=512)
TUNED = {
    "lightly's MoCo": {
        "small": replace(_MOCO, lr=0.02),
        "grey": replace(_MOCO, batch=128, lr=0.008, crop=0.85, jitter=1.0),
        "large": replace(_MOCO, lr=0.012, temperature=0.25, queue=512),
    },
    "lightly's FastSiam": {
        "small": replace(_FAST_SIAM, lr=0.06, crop=0.7, dim=256),
        "grey": replace(_FAST_SIAM, lr=0.05, crop=0.8, dim=1024),
        "large": replace(_FAST_SIAM, lr=0.03),
    },
}


def _ours(config: Config, source: Any, seconds: float, device: torch.device) -> tuple[float, float]:
    """As for lightly, the budget is for training alone."""
    unscored = amend(config, {"train.minutes": seconds / 60, "eval.metrics": []})
    decided = applied(unscored, fit_to_time(unscored, source, device, Job(), lambda: seconds, 1).chosen, source)
    trainer = build_trainer(decided, device, Job(), source=source)
    trainer.run(lambda row, scores: None, lambda: None)
    return trainer.pace.seconds, Evaluator(config, source, device)(trainer.learner.method.encoder, 0)["knn"]


def climb(contender: str, words: list[str], budgets: list[float], device: torch.device) -> Points:
    on_cpu = device.type == "cpu"
    if on_cpu:
        torch.set_num_threads(1)
    config = settings(["recipe=folder", "data.cache=memory", *["data.workers=1"] * on_cpu, *words], device)
    tune_process(device, config.train.precision)
    source = training_source(config, device)
    if contender == OURS:
        return [_ours(config, source, seconds, device) for seconds in budgets]
    channels, side, _ = source.inputs[0].shape
    rival = TUNED[contender]["grey" if channels == 1 else "small" if side <= 48 else "large"]
    images, workers = training_images(source), 0 if on_cpu else min(16, cpu_count())
    return [train_rival(config, source, images, rival, seconds, workers) for seconds in budgets]


def _means(seeds: list[Points]) -> list[tuple[float, float, float]]:
    """For each budget: seconds, kNN and its standard deviation over seeds."""
    found = []
    for runs in zip(*seeds):
        seconds, scores = zip(*runs)
        found.append((fmean(seconds), fmean(scores), stdev(scores) if len(scores) > 1 else 0.0))
    return found


def draw(results: dict[str, list[Points]]) -> bytes:
    with mpl.rc_context(STYLE):
        chart = Chart()
        for index, (name, seeds) in enumerate(results.items()):
            chart.axes.errorbar(*zip(*_means(seeds)), label=name, **pen_for(index))
        chart.axes.set(xlabel="Seconds of training", ylabel="kNN accuracy (%)", xscale="log")
        chart.axes.xaxis.set_major_formatter("{x:g}")
        return chart.finished().render("svg")


def budget(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    """Finished ladders are kept, so the same command goes on where it was stopped."""
    config = settings(["recipe=folder", *extra], pace.device)
    if not config.eval.metrics:
        raise MocoError("budget compares kNN, so it needs eval.metrics=knn.")
    name = f"{Path(config.data.root or config.data.name).stem}-{Path(config.model.backbone).name}"
    file, budgets = FOLDER / f"{name}.json", [pace.seconds * factor for factor in LADDER]
    FOLDER.mkdir(parents=True, exist_ok=True)
    kept = json.loads(file.read_text()) if file.exists() else {}
    contenders, seeds = [OURS, *(TUNED if baselines.HAS_LIGHTLY else ())], range(pace.rounds)

    def key(contender: str, seed: int) -> str:
        return f"{contender}, seed {seed}, {pace.seconds:g} s on {pace.device.type}, {' '.join(extra)}"

    at_once = min(cpu_count(), 8) if pace.device.type == "cpu" else 1
    with ProcessPoolExecutor(at_once, get_context("spawn"), max_tasks_per_child=1) as pool:
        climbing = {
            pool.submit(climb, contender, [*extra, f"seed={seed}"], budgets, pace.device): key(contender, seed)
            for seed in seeds
            for contender in contenders
            if key(contender, seed) not in kept
        }
        for done in as_completed(climbing):
            kept[climbing[done]] = done.result()
            write_text(file, json.dumps(kept, indent=1))
    results = {contender: [kept[key(contender, seed)] for seed in seeds] for contender in contenders}
    for contender, found in results.items():
        points = (f"{score:.1f} ± {spread:.1f} in {seconds:.3g} s" for seconds, score, spread in _means(found))
        yield f"{name}: {contender}", "; ".join(points)
    file.with_suffix(".svg").write_bytes(draw(results))
    yield "The plot", str(file.with_suffix(".svg"))
