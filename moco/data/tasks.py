"""Continual learning as a schedule: classes arrive in tasks, and a few exemplars of each are replayed."""

from dataclasses import dataclass

import numpy as np

from moco.config.schema import Continual
from moco.data.draws import Stream, permutation
from moco.errors import MocoError


@dataclass(frozen=True)
class Task:
    classes: np.ndarray
    pool: np.ndarray  # the task's own samples and the exemplars of earlier ones
    exemplars: np.ndarray  # of every class so far


def plan_tasks(labels: np.ndarray, settings: Continual, seed: int) -> list[Task]:
    classes, count = np.unique(labels), settings.tasks or 1
    if count > len(classes):
        raise MocoError(f"continual.tasks={count} exceeds the {len(classes)} classes of the data.")
    shuffled = permutation(len(labels), seed, Stream.TASKS, 0)
    tasks: list[Task] = []
    kept = np.empty(0, dtype=np.int64)
    for arriving in np.array_split(classes[permutation(len(classes), seed, Stream.TASKS, 1)], count):
        own = [shuffled[labels[shuffled] == label][: settings.shots if tasks else None] for label in arriving]
        pool = np.concatenate([*own, kept])
        kept = np.concatenate([kept, *(samples[: settings.exemplars] for samples in own)])
        tasks.append(Task(arriving, pool, kept))
    return tasks
