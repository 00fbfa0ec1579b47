"""Which features each kind of benchmark needs, and which metrics they give."""

import copy
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from moco.config.registry import Part, require
from moco.config.schema import Config
from moco.data.order import Order
from moco.data.source import Classification, Retrieval, Source
from moco.errors import MocoError
from moco.evaluation import geometry
from moco.evaluation.material import Material
from moco.evaluation.metrics import Scores
from moco.evaluation.polling import Poll, never, on_rank_zero
from moco.models.encoder import Encoder
from moco.system.seeding import seeded

log = logging.getLogger("moco")
Scoring = Callable[[Poll], Scores]  # what is left for rank 0 once everything is encoded


class Evaluation(NamedTuple):
    scores: Scores
    state: dict[str, Any]


def _for_unseen_classes(metrics: list[Part]) -> list[Part]:
    """Retrieval and clustering take the place of our classifiers."""
    classifiers = [part for part in metrics if not part.foreign and "judge" in [one.name for one in part.wants()]]
    if not classifiers:
        return metrics
    log.info(
        "Training lacks the held-out classes, so no classifier could predict them. They are scored by retrieval and "
        "clustering, in place of %s.",
        ", ".join(part.name for part in classifiers),
    )
    kept = [part for part in metrics if part not in classifiers]
    return kept + [part for name in ("retrieval", "clustering") if (part := require("eval.metrics", name)) not in kept]


class Evaluator:
    """All ranks call it and share the encoding. Rank 0 alone computes and returns the scores."""

    def __init__(self, config: Config, source: Source, device: torch.device, picture: bool = False) -> None:
        self.config, self.settings = config, config.eval
        self.source, self.device, self.picture = source, device, picture
        self.state: dict[str, Any] = {}  # details of the last evaluation that are not numbers; JSON
        self.untrained: Evaluation | None = None  # that of step 0, where it has been taken already
        benchmark = source.benchmark
        self.metrics = config.metric_parts
        if isinstance(benchmark, Classification) and benchmark.unseen:
            self.metrics = _for_unseen_classes(self.metrics)
        for part in self.metrics:
            if "prompts" in part.traits.tasks and isinstance(benchmark, Retrieval) and benchmark.class_names is None:
                raise MocoError(f"eval.metrics: {part.name} needs a {config.columns.label} column (columns.label).")

    def steps(self, order: Order) -> set[int]:
        """After which numbers of steps to evaluate."""
        if not self.settings.metrics or self.source.benchmark is None:
            return set()
        parts = min(self.settings.during + 1, order.steps)
        return {order.steps * part // parts for part in range(parts + 1)}

    def __call__(self, encoder: Encoder, step: int, poll: Poll = never) -> Scores:
        if self.source.benchmark is None:
            return {}
        if step == 0 and self.untrained:
            self.state = self.untrained.state
            return self.untrained.scores
        return on_rank_zero(self._scoring(encoder, step, poll), poll, self.device) or {}

    def _scoring(self, encoder: Encoder, step: int, poll: Poll) -> Scoring:
        material = Material(self.config, self.source, encoder, self.device, poll, self.state)
        calls = [(part, self.config.arguments(part, material)) for part in self.metrics]
        pictured = material.features if self.picture and isinstance(material.task, Classification) else None

        def score(poll: Poll) -> Scores:
            scores: Scores = {}
            for part, arguments in calls:
                poll()
                if part.foreign:  # it may write into them
                    arguments = {
                        name: copy.deepcopy(value) if name.endswith(("features", "labels")) else value
                        for name, value in arguments.items()
                    }
                with seeded(0):
                    found = part.load()(**arguments | ({"poll": poll} if "poll" in arguments else {}))
                scores |= _as_scores(part, found)
            if pictured is not None:
                self.state |= {
                    "tsne": geometry.tsne(pictured, np.asarray(material.labels)),
                    "classes": material.task.classes,
                }
            return scores

        return score


def _as_scores(part: Part, found: Any) -> Scores:
    try:
        scores = {
            str(name): float(value)
            for name, value in (found if isinstance(found, dict) else {part.name: found}).items()
        }
    except (TypeError, ValueError, RuntimeError):
        raise MocoError(f"{part} must give a number, or a dict of numbers; it gave {found!r:.80}.") from None
    if part.foreign:  # a row has other numbers too, such as its loss and step
        return {name if name == part.name else f"{part.name}_{name}": value for name, value in scores.items()}
    return scores
