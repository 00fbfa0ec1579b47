"""`tools/bench.py commands`. Times are the processor's, with torch on one thread, in float32.

A module for each kind of data makes it up, names our settings, and holds the script that does the same work.
"""

import gc
import io
import itertools
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from moco.commands.main import main
from moco.errors import MocoError
from moco.evaluation import classifiers
from tools.benchmarks.commands import plain
from tools.benchmarks.race import Lap, Pace

Lines = Iterator[tuple[str, str]]
Job = Callable[[], Any]
KINDS = {
    "images": "a DataLoader loop",
    "text": "sentence-transformers",
    "captions": "a DataLoader loop",
    "series": "a DataLoader loop",
    "interactions": "pandas and a DataLoader loop",
}
_ALWAYS = "train.epochs=1 train.device=cpu train.precision=fp32 data.workers=1 eval.metrics=[] wandb.mode=disabled"


@contextmanager
def _silenced() -> Iterator[io.StringIO]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        yield errors


def _moco(*words: object) -> None:
    with _silenced() as errors:
        if main(list(map(str, words))):
            raise MocoError(errors.getvalue())


class Task:
    """One kind of data at one size, with a run trained on it."""

    def __init__(self, kind: str, times: int, scratch: Path) -> None:
        self.script: ModuleType = import_module(f"{__package__}.{kind}")
        self.count, self.folder = times * self.script.SMALL, scratch / f"{kind}{times}"
        self._numbers = itertools.count()
        self.data, self.run = self.folder / "data", self.folder / "run"
        self.data.mkdir(parents=True)
        with _silenced():
            self.script.make(self.data, self.count)

    def new(self, suffix: str = "") -> Path:
        return self.folder / f"{next(self._numbers)}{suffix}"

    def train(self, *more: str) -> None:
        settings = [word.format(data=self.data) for word in f"{self.script.SETTINGS} {_ALWAYS}".split()]
        out = self.new() if self.run.exists() else self.run
        _moco("train", *settings, *more, f"data.root={self.data}", f"out={out}")

    def jobs(self) -> dict[str, tuple[Job, Job | None]]:
        """Ours and the alternative. The first trains the run that the others read."""
        script, data, run = self.script, self.data, self.run
        return {
            "train": (self.train, lambda: script.train(data, self.new(".pt"))),
            "eval": (
                partial(_moco, "eval", run, f"eval.metrics={script.METRICS}", "train.device=cpu"),
                partial(script.evaluate, data, run),
            ),
            "embed": (
                lambda: _moco("embed", run, data / script.EMBEDDED, self.new(".npz"), "train.device=cpu"),
                lambda: script.embed(data, run, self.new(".npz")),
            ),
            "report": (partial(_moco, "report", run), None),
            "export": (
                lambda: _moco("export", run, self.new(".safetensors")),
                lambda: plain.export(run, self.new(".safetensors")),
            ),
        }


def _seconds(job: Job) -> float:
    """Of this process's threads, and of the processes that it waited for."""

    def now() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with _silenced():
        began = now()
        job()
        return now() - began


def _compared(ours: Job, theirs: Job | None, name: str, pace: Pace) -> str:
    """In turns. Slow work gets fewer rounds."""
    times: list[list[float]] = []
    gc.freeze()  # or a round now and then would pay for a walk through all that was imported
    fewest, seconds = (2, 3 * pace.seconds) if theirs else (1, pace.seconds)
    while len(times) < pace.rounds and (len(times) < fewest or np.sum(times) < seconds):
        times.append([_seconds(job) for job in (ours, theirs) if job])
    mine, *others = zip(*times)
    if not others:
        return f"{statistics.median(mine):.3f} s; no alternative"
    ratio = Lap(list(others[0]), 0).over(Lap(list(mine), 0))
    return f"{statistics.median(mine):.3f} s; {name} {statistics.median(others[0]):.3f} s; {ratio}"


def _start_up(kind: str, task: Task, pace: Pace) -> tuple[str, str]:
    def python(*words: object) -> None:
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3]), "OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, *map(str, words)], env=environment, check=True, capture_output=True)

    script = f"import pathlib, sys, {task.script.__name__} as own; own.embed(*map(pathlib.Path, sys.argv[1:]))"
    embedded = task.data / task.script.EMBEDDED
    return f"Start-up: a new process embeds the small {kind} input", _compared(
        lambda: python("-m", "moco", "embed", task.run, embedded, task.new(".npz"), "train.device=cpu"),
        lambda: python("-c", script, task.data, task.run, task.new(".npz")),
        KINDS[kind],
        pace,
    )


def _kind(kind: str, scratch: Path, pace: Pace) -> Lines:
    small, large = (Task(kind, times, scratch) for times in (1, 10))
    for command, jobs in small.jobs().items():
        for job in filter(None, jobs if command != "report" or kind == "images" else ()):
            _seconds(job)  # which imports what it needs
        for task in (small, large):
            name = "torch.load and save_file" if command == "export" else KINDS[kind]
            yield f"{command}, {kind}, {task.count:,} {task.script.UNIT}", _compared(*task.jobs()[command], name, pace)
    if kind in ("images", "text"):
        yield _start_up(kind, small, pace)


def _metrics(count: int, pace: Pace) -> Lines:
    """Ten overlapping classes. As in a network's features, a few directions hold most of the variance."""
    random, labels, cpu = np.random.default_rng(0), np.arange(count + count // 4) % 10, torch.device("cpu")
    hidden = 0.15 * random.normal(size=(10, 512))[labels] + random.normal(size=(len(labels), 512))
    mixed = torch.from_numpy((hidden / np.arange(1, 513) ** 0.5) @ random.normal(size=(512, 512))).float().relu()
    train, queries, labels = mixed[:count], mixed[count:], labels[:count]
    for name, ours in (("knn", partial(classifiers.knn, k=20)), ("linear", classifiers.linear_probe)):
        fit = partial(plain.classifiers()[name].fit, train.numpy(), labels)
        jobs = partial(ours, train, labels, queries, cpu), lambda fit=fit: fit().predict(queries.numpy())
        yield f"{name} alone, {count:,} × 512 features", _compared(*jobs, "scikit-learn", pace)


def commands(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    if not all(map(find_spec, ("pandas", "sentence_transformers"))):
        raise MocoError('commands needs pandas and sentence-transformers. In the checkout, run: pip install ".[bench]"')
    plain.classifiers()  # loads the libraries whose threads are then limited
    torch.set_num_threads(1)
    yield "In processor time, on one thread, in float32", "Ours; the alternative; theirs over ours. Slow rows: 2 rounds"
    with threadpool_limits(1):
        for kind in KINDS:
            yield from _kind(kind, scratch, pace)
        for count in (1000, 10_000):
            yield from _metrics(count, pace)
