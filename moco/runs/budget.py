"""Before a new run: choose the settings that are `auto`, and turn `train.minutes` into steps."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from moco.config.automatic import Situation, choose, in_effect
from moco.config.parse import Settings, amend, as_words
from moco.config.schema import Config
from moco.data.source import Source
from moco.data.sources.images import ImageSource
from moco.distributed.collectives import world_size
from moco.distributed.job import Job
from moco.errors import MocoError
from moco.evaluation.evaluator import Evaluation
from moco.runs.build import build_trainer, with_precision
from moco.runs.opening import training_source
from moco.runs.weights import read_weights
from moco.system.device import choose_device, tune_process
from moco.system.printing import duration, quietly
from moco.training.loop import Trainer
from moco.training.memory import explaining_memory
from moco.training.timing import Costs, time_steps

log = logging.getLogger("moco")
_TIMED_SHARE, _LEAST_TIMED, _MOST_TIMED = 0.04, 0.5, 10.0  # of the budget for each round, and its bounds in seconds
_ROUNDS = 3
_LEAST_TRAINING = 0.5  # of the budget, however long the rest takes
_EVALUATING = 0.15  # of the budget, at most, where `eval.during` is `auto`
_LONG_RUN = 1 << 30  # samples
_CHANGE_THE_PACE = ("augment.", "model.", "train.batch_size", "train.optimizer", "queue.size", "method.loss")


@dataclass(frozen=True)
class Decision:
    chosen: Settings  # a value for each of `Config.open_settings`
    untrained: Evaluation | None = None  # if it was taken to time it, so that the run need not repeat it


def _situation(config: Config, source: Source, processes: int) -> Situation:
    train = config.train
    has_weights = config.model.weights and "model.small_stem" in config.undecided
    return Situation(
        samples=source.size,
        side=source.images.augmenter.size if isinstance(source, ImageSource) else None,
        steps=lambda batch: train.steps or train.epochs * (source.size // batch),
        processes=processes,
        stem_of_weights=(
            read_weights(Path(config.model.weights or "")).model.get("small_stem", False) if has_weights else None
        ),
    )


def applied(config: Config, chosen: Settings, source: Source) -> Config:
    """The source was opened before its views were chosen, and now gets them."""
    decided = amend(config, chosen)
    if isinstance(source, ImageSource) and not config.views_part.foreign:
        source.set_augment(decided.augment, decided.data)
    return decided


def _build_trial(config: Config, source: Source, device: torch.device, job: Job) -> Trainer:
    """A run that is only measured. Most steps of the real one meet a full queue."""
    with suppress(MocoError):
        config = amend(config, {"queue.init": "random"})
    with quietly():
        return build_trainer(config, device, job, source=source)


def _find_pace(
    config: Config, source: Source, device: torch.device, job: Job, situation: Situation, seconds: float
) -> tuple[Settings, Costs]:
    """The rules need the length, and the length needs the pace under the rules' choice. So they take turns.

    Returns the choices that the pace depends on, and the costs under them.
    """
    timed = min(max(_TIMED_SHARE * seconds, _LEAST_TIMED), _MOST_TIMED)

    def choice(samples: int) -> Settings:
        return choose(config, replace(situation, steps=lambda batch: samples // batch))

    def pace_of(chosen: Settings) -> Settings:
        return {key: value for key, value in chosen.items() if key.startswith(_CHANGE_THE_PACE)}

    def costs_under(settings: Settings, seconds: float) -> Costs:
        trial = applied(config, settings, source)
        trainer = _build_trial(trial, source, device, job)
        with quietly(), explaining_memory(trainer.learner):
            return time_steps(trainer, seconds, trial.staleness.every)

    # The first round only finds the order of magnitude. A GPU idles at a small batch, and a CPU is slow at a large one.
    chosen, steps = choice(_LONG_RUN if device.type == "cuda" else 0), 1
    for turn in range(_ROUNDS):
        # The length decides whether images are cached and steps are compiled.
        trial = chosen | {"train.steps": steps, "queue.from_step": 0} | ({} if turn else {"staleness.every": 0})
        costs = costs_under(trial, timed if turn else timed / 3)
        samples, timed_with = costs.steps_in(seconds) * amend(config, trial).train.batch_size, pace_of(chosen)
        chosen = choice(samples)
        steps = max(1, samples // amend(config, chosen).train.batch_size)
        if turn and pace_of(chosen) == timed_with:
            break
    if config.queue.from_step:
        early = costs_under(trial | {"queue.from_step": _LONG_RUN, "staleness.every": 0}, timed / 2)
        costs = replace(costs, early_steps=config.queue.from_step, early_step=early.step)
    return timed_with, replace(costs, dense_start=not config.negatives.fresh)


def _time_evaluation(config: Config, source: Source, device: torch.device, job: Job) -> tuple[Evaluation | None, float]:
    if not (config.eval.metrics and source.benchmark):
        return None, 0.0
    trainer = _build_trial(config, source, device, job)
    began = time.perf_counter()
    scores = trainer.evaluator(trainer.learner.method.encoder, 0)
    return Evaluation(scores, trainer.evaluator.state), job.on_leader(lambda: time.perf_counter() - began)


def fit_to_time(
    config: Config, source: Source, device: torch.device, job: Job, seconds_left: Callable[[], float], processes: int
) -> Decision:
    budget, situation = 60 * (config.train.minutes or 0), _situation(config, source, processes)
    least = _LEAST_TRAINING * budget
    paced, costs = _find_pace(config, source, device, job, situation, max(job.on_leader(seconds_left), least))

    def choice(steps: int, evaluations: int = situation.evaluations) -> Settings:
        fixed = amend(config, paced | {"train.steps": steps})
        known = replace(_situation(fixed, source, processes), evaluations=evaluations)
        return paced | choose(fixed, known) | {"train.steps": steps}

    untrained, evaluating = _time_evaluation(amend(config, choice(1)), source, device, job)
    evaluations = int(_EVALUATING * budget / evaluating) if evaluating else situation.evaluations
    left = job.on_leader(seconds_left) - (amend(config, choice(1, evaluations)).eval.during + 1) * evaluating
    if left < least:
        advice = f" One evaluation takes {duration(evaluating)}: see eval.gallery, eval.during and eval.metrics."
        log.warning(
            "Starting, timing and evaluating take over half of train.minutes. Training still gets half, so the run "
            "will end about %s late.%s",
            *(duration(least - left), advice if evaluating > _EVALUATING * budget / 2 else ""),
        )
    chosen = choice(costs.steps_in(max(left, least)), evaluations)
    return Decision({key: chosen[key] for key in config.open_settings}, untrained)


def decide(
    config: Config,
    source: Source,
    device: torch.device,
    job: Job,
    began: float,
    done: int = 0,
    processes: int | None = None,
) -> tuple[Config, Decision]:
    """All ranks call this, and the source gets the chosen views.

    The budget `began` then, by `time.monotonic`. It pays for the steps after those that are `done`.
    """
    processes = processes or world_size()
    if "train.steps" in config.open_settings:
        end = began + 60 * (config.train.minutes or 0)
        log.info("Timing a few steps, to fit the run into %s.", duration(end - began))
        decision = fit_to_time(config, source, device, job, lambda: end - time.monotonic(), processes)
        decision.chosen["train.steps"] += done
    else:
        decision = Decision(choose(config, _situation(config, source, processes)))
    if not decision.chosen:
        return config, decision
    decided = applied(config, decision.chosen, source)
    shown = {key: value for key, value in decision.chosen.items() if in_effect(decided, key)}
    log.info("Chosen for this data and length: %s", " ".join(as_words(shown)))
    return decided, decision


def decide_alone(config: Config, processes: int = 1) -> tuple[Config, Decision, Source]:
    """For a run that this process only plans, and that will have so many `processes`."""
    began, device = time.monotonic(), choose_device(config.train.device)
    config = with_precision(config, device)
    tune_process(device, config.train.precision)
    source = training_source(config, device)
    return *decide(config, source, device, Job(), began, processes=processes), source
