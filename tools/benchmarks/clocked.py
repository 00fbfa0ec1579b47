"""Contenders that train on one thread until a CPU clock runs out, with their schedule laid over that time."""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch
from pydantic import TypeAdapter

from moco.config.schema import Config
from moco.data.source import Source
from moco.distributed.job import Job
from moco.models.encoder import Encoder
from moco.runs.build import build_trainer
from moco.training.schedule import rates

CPU = torch.device("cpu")
ENDLESS = 10**7  # steps


class Clock:
    """CPU seconds from its making. The schedule spans what is left of them at the first step."""

    def __init__(self, seconds: float) -> None:
        self.began, self.seconds, self._first = time.process_time(), seconds, None

    def elapsed(self) -> float:
        return time.process_time() - self.began

    def progress(self) -> float:
        now = self.elapsed()
        if self._first is None:
            self._first = now
        return min(1.0, (now - self._first) / (self.seconds - self._first)) if now < self.seconds else 1.0


def train_until(config: Config, clock: Clock, source: Source | None = None) -> tuple[Encoder, int]:
    """The encoder as trained, and the samples that it has met. The warm-up keeps its share of `config`'s length."""
    learner = build_trainer(config, CPU, Job(), source=source).learner
    stage = learner.planner.order.stage(0)
    learner.rate = lambda step: rates(config.train, stage, clock.progress() * len(stage.steps))
    for plan in learner.plans(range(ENDLESS)):
        if clock.progress() == 1:
            break
        plan.logged = (plan.step + 1) % config.train.log_every == 0 or learner.method.measures(plan.step)
        learner.step(plan)
    return learner.method.encoder, plan.step * len(plan.ids)


def rival_of[T](kind: type[T], words: Sequence[str]) -> T:
    """A dataclass from `name=value` words. A tuple's values stand between commas."""
    given = dict(word.split("=") for word in words)
    split = {
        name: value.split(",") if isinstance(getattr(kind, name), tuple) else value for name, value in given.items()
    }
    return TypeAdapter(kind).validate_python(split)


def parse(parser: argparse.ArgumentParser, sides: Iterable[str], seconds: float) -> argparse.Namespace:
    names = " or ".join(sides)
    parser.add_argument("contenders", nargs="+", help=f"{names}, then perhaps time=SHARE, then its settings")
    parser.add_argument("--split", default="val", choices=["val", "test"])
    parser.add_argument("--seconds", type=float, default=seconds)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if not all(words.split() and words.split()[0] in sides for words in options.contenders) or options.seeds < 1:
        parser.error(f"each contender begins with {names}, and needs a seed")
    torch.set_num_threads(1)
    return options


def _contend(contend: Callable[..., list[float]], contender: str, seed: int, seconds: float) -> list[float]:
    side, *words = contender.split()
    share = float(words.pop(0).removeprefix("time=")) if words and words[0].startswith("time=") else 1.0
    torch.manual_seed(seed)
    return contend(side, words, seed, share * seconds)


def compare(contend: Callable[..., list[float]], options: argparse.Namespace, columns: dict[str, str]) -> None:
    """Prints a table. `contend(side, words, seed, seconds)` gives a number for each of `columns`, which have formats.

    Each run is forked from here, so that all start with the same imports and none pays for them.
    """
    print(f"| Contender | {' | '.join(columns)} |\n" + "| --- " * (len(columns) + 1) + "|")
    results: dict[str, list[list[float]]] = {contender: [] for contender in options.contenders}
    for seed in range(options.seeds):  # contenders take turns, so that a machine's moods fall on all
        for contender, found in results.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                found.append(process.submit(_contend, contend, contender, seed, options.seconds).result())
            if seed == options.seeds - 1:
                cells = [format(statistics.fmean(values), form) for values, form in zip(zip(*found), columns.values())]
                cells[0] += f" ({', '.join(f'{result[0]:.1f}' for result in found)})"
                print(f"| `{contender}` | {' | '.join(cells)} |", flush=True)
