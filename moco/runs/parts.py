"""What a method, a loss or a policy can name as a parameter. Each is made from the settings on demand."""

import logging
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from moco.config.schema import Config
from moco.data.plan import Planner
from moco.errors import MocoError
from moco.losses.answers import Answers
from moco.losses.selection import Selection
from moco.losses.stored import ForEachQuery
from moco.memory.bucket import FeatureBucket
from moco.methods.contrast import Contrast
from moco.methods.descriptions import Described
from moco.methods.keys import KeyEncoder
from moco.methods.method import Loss
from moco.methods.negatives import Negatives
from moco.methods.refresher import Refresher
from moco.methods.replay import Replay
from moco.methods.sizes import Sizes
from moco.methods.store import Store
from moco.models.encoder import Encoder
from moco.system.device import upload

log = logging.getLogger("moco")


class Parts:
    def __init__(self, config: Config, encoder: Encoder, planner: Planner) -> None:
        self._config, self._planner, method = config, planner, config.method
        self.encoder, self.device, self.steps = encoder, planner.device, planner.order.steps
        self.temperature, self.momentum, self.symmetric = method.temperature, method.momentum, method.symmetric
        self.view_count, self.given_only = planner.source.view_count, config.negatives.strategy == "given"
        self.margin, self.slope, self.closeness = method.margin, method.slope, method.closeness
        self.softness, self.key_temperature = method.softness, method.key_temperature
        self.budget, self.ridge = config.refresh_budget, config.refresh.ridge
        self.labelled, self.normalised, self._bank = (
            bool(config.objective_has("labels")),
            encoder.normalise,
            config.uses_bank,
        )
        self.classes = 0 if planner.source.labels is None else int(planner.source.labels.max()) + 1

    @cached_property
    def contrast(self) -> Contrast:
        config, negatives = self._config, self._config.negatives
        answers = self._planner.source.answers
        selection = Selection(
            same_id=config.queue.mask_same_id,
            same_label=negatives.mask_same_label,
            max_similarity=negatives.max_similarity,
            positive_margin=negatives.positive_margin,
            count=negatives.count,
            mined=negatives.strategy == "mined",
            skip=negatives.skip,
            answers=None if answers is None else Answers(upload(answers, self.device)),
        )
        half = self.encoder.normalise and self.encoder.dtype != torch.float32
        own_key = self.labelled and not self._bank and not config.two_views
        return Contrast(selection, config.method.loss_scale, config.seed, half, spare=int(own_key))

    @cached_property
    def loss(self) -> Loss:
        part = self._config.loss_part
        assert part
        loss = partial(part.load(), **self._config.arguments(part, self, given=3))
        return loss if part.traits.whole else ForEachQuery(loss, str(part), check=not part.traits.capturable)

    @cached_property
    def key_encoder(self) -> KeyEncoder:
        return KeyEncoder(self.encoder, self.momentum, self._config.method.momentum_to, self.steps)

    @cached_property
    def sizes(self) -> Sizes:
        augment = self._config.augment
        return Sizes(self._planner.source.inputs[0].get("size", 0), augment.grow_from, augment.small_crops, self.steps)

    @cached_property
    def swapped(self) -> Negatives | None:
        """A queue holds one tower's keys, so the other direction takes all of the batch's."""
        if len(self.encoder.towers) == 1 or not self._config.stores_features:
            return None
        return Negatives(replace(self.contrast, selection=replace(self.contrast.selection, count=None)))

    @cached_property
    def store(self) -> Negatives:
        config, planner, queue = self._config, self._planner, self._config.queue
        if not config.stores_features:
            return Negatives(self.contrast)
        filler, samples = self.encoder if self._bank else self.key_encoder.encoder, planner.source.size
        views = (0,) if self._bank else (0, 1) if self.symmetric and self.swapped is None else (1,)
        bucket = FeatureBucket(
            samples if self._bank else queue.size,
            filler.dim,
            address="id" if self._bank else "fifo",
            group_size=filler.group_size,
            normalised=filler.normalise,
            init=queue.init,
            waiting=queue.delay * planner.size * len(views),
            device=self.device,
            seed=config.seed,
        )
        if bucket.size > samples:
            log.warning(
                "queue.size (%d) exceeds the %d training samples, so every query meets its own sample there. %s",
                queue.size,
                samples,
                "Those keys are masked." if queue.mask_same_id else "Set queue.mask_same_id=true to mask those keys.",
            )
        remake = partial(planner.remake, size=filler.group_size, shuffled=not self._bank)
        replay = Replay(filler, remake, planner.size, self.device)
        policy = config.policy_part.load()(**config.arguments(config.policy_part, self))
        return Store(
            self.contrast,
            bucket,
            Refresher(policy, config.refresh.every, replay, self.temperature),
            views,
            sample=queue.sample,
            decay=config.method.age_decay,
            every=config.staleness.every,
            groups=config.staleness.groups,
            content=None if planner.content is None else upload(planner.content, self.device),
        )

    @cached_property
    def described(self) -> Described:
        texts, labels, order = self._planner.source.descriptions, self._planner.source.labels, self._planner.order
        if texts is None or texts.labels is None or labels is None:
            raise MocoError("method.name=descriptions needs a labels file with a description for every class.")
        if self._config.model.head_norm:
            raise MocoError(
                "method.name=descriptions cannot group its descriptions for BatchNorm. Unset model.head_norm."
            )
        seen = [np.flatnonzero(np.isin(texts.labels, labels[stage.pool])) for stage in order.stages]
        stages = [(texts.read(rows), upload(texts.labels[rows], self.device)) for rows in seen]
        return lambda step: stages[order.stage_index(step)]
