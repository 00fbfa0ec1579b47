"""What a metric can ask for. Features are encoded when first named, and once."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config
from moco.data.draws import hashed, subset
from moco.data.source import Classification, Items, Retrieval, Source
from moco.errors import MocoError
from moco.evaluation import classifiers
from moco.evaluation.features import encode_items
from moco.evaluation.finetune import FineTuning
from moco.evaluation.polling import Poll
from moco.evaluation.published_probe import published_probe
from moco.models.encoder import Encoder

_ALIGNED_PAIRS = 2048


class Material:
    """`details` takes what is not a number."""

    def __init__(
        self,
        config: Config,
        source: Source,
        encoder: Encoder,
        device: torch.device,
        poll: Poll,
        details: dict[str, Any],
    ) -> None:
        self._config, self._source, self._encoder, self.details, self._judged = config, source, encoder, details, False
        self._encode = partial(encode_items, encoder, layer=config.eval.layer, poll=poll)
        self.task: Any = source.benchmark
        self.settings, self.device, self.poll = config.eval, device, poll
        self.cosine = config.method.similarity == "cosine"
        task: Any = self.task
        if isinstance(task, Classification):
            self._first, self._second = task.held_out, task.train.take(subset(task.train.count, config.eval.gallery))
        else:
            self._first, self._second = (
                (task.queries, task.candidates) if isinstance(task, Retrieval) else (task.first, task.second)
            )
        self.labels, self.train_labels = self._first.labels, self._second.labels

    @cached_property
    def features(self) -> Tensor:
        """Of the held-out samples; of the queries, or the first of each pair."""
        return self._encode(self._first)

    @cached_property
    def others(self) -> Tensor:
        """Of the training samples; of the candidates, or the second of each pair."""
        return self._encode(self._second)

    @property
    def train_features(self) -> Tensor:
        return self.others

    @cached_property
    def prompts(self) -> Tensor:
        return self._encode(self.task.class_names)

    @cached_property
    def views(self) -> list[Tensor]:
        """Two of each of some training samples. None where they differ only by dropout, which evaluation lacks."""
        source, ids = self._source, subset(self._source.size, _ALIGNED_PAIRS)

        def read(view: int, rows: np.ndarray) -> Tensor:
            return source.views(ids[rows], {view: hashed(view, ids[rows])})[0]

        return [] if source.needs_dropout else [self._encode(Items(len(ids), partial(read, view))) for view in (0, 1)]

    @property
    def published_probe(self) -> Callable[[], np.ndarray] | None:
        if self.settings.probe != "imagenet":
            return None
        if self._source.labels is None:
            raise MocoError("eval.probe=imagenet needs a label for every training sample. Set eval.probe=auto.")
        protocol = self._config.method_part.traits.probe
        return partial(
            published_probe, self._encoder, self._source, self.features, self.settings.layer, self.device, protocol
        )

    @property
    def fine_tuning(self) -> FineTuning:
        spec = self._source.inputs[0]
        if spec.kind != "image":
            raise MocoError(f"eval.metrics: finetune is for images, and this is {spec.kind} data.")
        return FineTuning(self._config, self._encoder, spec, self._second, self._first, self.device)

    def judge(self, name: str, predicted: np.ndarray) -> dict[str, float]:
        answers = np.asarray(self.labels)
        if not self._judged:
            self.details["confused"] = classifiers.confused_pairs(predicted, answers, self.task.classes)
        self._judged = True
        return classifiers.accuracies(name, predicted, answers)
