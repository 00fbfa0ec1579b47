"""Evaluation after each task of a continual run: the nearest prototype of the exemplars, among the classes seen."""

from functools import partial

import numpy as np
import torch

from moco.config.schema import Config
from moco.data.order import Order
from moco.data.source import Classification, Source
from moco.data.tasks import Task
from moco.evaluation import classifiers
from moco.evaluation.evaluator import Evaluator, Scoring
from moco.evaluation.features import encode_items
from moco.evaluation.metrics import Scores
from moco.evaluation.polling import Poll
from moco.models.encoder import Encoder


def forgetting(history: list[list[float]]) -> float:
    """`history[t][j]` is the accuracy on task j after task t. The mean fall from each earlier task's best."""
    *earlier, last = history
    return float(np.mean([max(row[j] for row in earlier[j:]) - last[j] for j in range(len(earlier))]))


class ContinualEvaluator(Evaluator):
    def __init__(self, config: Config, source: Source, device: torch.device, tasks: list[Task], order: Order) -> None:
        super().__init__(config, source, device)
        self.tasks, self.order = tasks, order

    def steps(self, order: Order) -> set[int]:
        return super().steps(order) and {0, *(stage.steps.stop for stage in order.stages)}

    def _scoring(self, encoder: Encoder, step: int, poll: Poll) -> Scoring:
        task, encode = self.source.benchmark, partial(encode_items, encoder, layer=self.settings.layer, poll=poll)
        assert isinstance(task, Classification)
        # Before training, all tasks are scored: that is the baseline for the final figure.
        seen = self.tasks[: self.order.stage_index(step - 1) + 1] if step else self.tasks
        exemplars = task.train.take(seen[-1].exemplars)
        held_out = task.held_out.take(
            np.flatnonzero(np.isin(np.asarray(task.held_out.labels), np.asarray(exemplars.labels)))
        )
        train, queries, answers = encode(exemplars), encode(held_out), np.asarray(held_out.labels)

        def score(poll: Poll) -> Scores:
            predicted = classifiers.nearest_prototype(train, np.asarray(exemplars.labels), queries, self.device, poll)
            own = [np.isin(answers, each.classes) for each in seen]
            accuracies = [classifiers.accuracy(predicted[rows], answers[rows]) for rows in own]
            self.state["confused"] = classifiers.confused_pairs(predicted, answers, task.classes)
            scores = {
                "prototype": classifiers.accuracy(predicted, answers),
                "average_accuracy": float(np.mean(accuracies)),
            }
            if step:
                self.state.setdefault("task_accuracy", []).append(accuracies)
                if len(seen) > 1:
                    scores["forgetting"] = forgetting(self.state["task_accuracy"])
            return scores

        return score
