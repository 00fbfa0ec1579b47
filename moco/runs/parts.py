"""What a method, a loss or a policy can name as a parameter. Each is made from the settings on demand."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from moco.config.schema import Config
from moco.data.images.held import Transformed
from moco.data.plan import Planner
from moco.data.source import Source
from moco.errors import MocoError
from moco.losses.adapters import PerQueryLoss
from moco.losses.candidates import Answers, Selection
from moco.memory.bucket import FeatureBucket
from moco.memory.eviction import Eviction, oldest
from moco.memory.staleness import MeasuringSchedule
from moco.methods.batch import Contrast
from moco.methods.in_batch import Described
from moco.methods.method import Loss
from moco.methods.mining import CorpusIndex, MinedIndex
from moco.methods.moco import KeyEncoder
from moco.methods.pairs import Sides
from moco.methods.refresh import Reencoder, Refresher
from moco.methods.store import QueueStore, Store
from moco.models.encoder import Encoder
from moco.system.device import upload

log = logging.getLogger("moco")


def view_shapes(source: Source) -> list[tuple[int, ...]]:
    """Of each view that a user's transforms make. Empty for any other views."""
    images = getattr(source, "images", None)
    return images.transform.shapes if isinstance(images, Transformed) else []


class Parts:
    def __init__(self, config: Config, encoder: Encoder, planner: Planner) -> None:
        self._config, self._planner, method = config, planner, config.method
        self.encoder, self.device, self.steps = encoder, planner.device, planner.order.steps
        self.temperature, self.momentum, self.symmetric = method.temperature, method.momentum, method.symmetric
        self.view_count = len(view_shapes(planner.source)) or planner.source.view_count
        self.has_negatives, self.given_only = planner.source.view_count > 2, config.negatives.strategy == "given"
        self.margin, self.slope, self.closeness = method.margin, method.slope, method.closeness
        self.softness, self.key_temperature = method.softness, method.key_temperature
        self.budget, self.ridge = config.refresh_budget, config.refresh.ridge
        self.labelled, self.normalised = bool(config.objective_has("labels")), encoder.normalise
        self._bank = config.uses_bank
        self.classes = 0 if planner.source.labels is None else int(planner.source.labels.max()) + 1

    @cached_property
    def _selection(self) -> Selection:
        config, negatives = self._config, self._config.negatives
        answers = self._planner.source.answers
        return Selection(
            same_id=config.queue.mask_same_id,
            same_label=negatives.mask_same_label,
            max_similarity=negatives.max_similarity,
            positive_margin=negatives.positive_margin,
            count=negatives.count,
            mined=negatives.strategy == "mined",
            skip=negatives.skip,
            answers=None if answers is None else Answers(upload(answers, self.device)),
        )

    @cached_property
    def contrast(self) -> Contrast:
        config, selection = self._config, self._selection
        if config.negatives.fresh:  # the store has chosen, and the loss only filters
            selection = replace(selection, count=None, mined=False, skip=0)
        half = self.encoder.normalise and self.encoder.dtype != torch.float32
        own_key = self.labelled and not (self._bank or config.two_views or config.method_part.traits.one_view)
        return Contrast(selection, config.method.loss_scale, config.seed, half, extra_columns=int(own_key))

    @cached_property
    def loss(self) -> Loss:
        part = self._config.loss_part
        assert part
        loss = partial(part.load(), **self._config.arguments(part, self, given=3))
        return loss if part.traits.whole else PerQueryLoss(loss, str(part), check=not part.traits.capturable)

    @cached_property
    def key_encoder(self) -> KeyEncoder:
        return KeyEncoder(self.encoder, self.momentum)

    @cached_property
    def swapped(self) -> Store | None:
        """A queue holds one tower's keys, so the other direction takes all of the batch's."""
        if len(self.encoder.towers) == 1 or not self._config.stores_features:
            return None
        return Store(replace(self.contrast, selection=replace(self.contrast.selection, count=None)))

    def _eviction(self) -> Eviction | None:
        part = self._config.eviction_part
        if part.load() is oldest:
            return None
        return Eviction(partial(part.load(), **self._config.arguments(part, self, given=3)), str(part))

    def _store(self, views: tuple[int, ...], key_encoder: Encoder, shuffled: bool) -> QueueStore:
        config, planner, queue = self._config, self._planner, self._config.queue
        bucket = FeatureBucket(
            planner.source.size if self._bank else queue.size,
            key_encoder.dim,
            address="id" if self._bank else "fifo",
            group_size=key_encoder.group_size,
            normalised=key_encoder.normalise,
            regroups=True,
            init=queue.init,
            waiting=queue.delay * planner.size * len(views),
            device=self.device,
            seed=config.seed,
        )
        remake = partial(planner.remake, shuffled=shuffled)
        reencoder = Reencoder(key_encoder, partial(remake, size=key_encoder.group_size), planner.size, self.device)
        policy = config.policy_part.load()(**config.arguments(config.policy_part, self))
        make_store: Callable[..., QueueStore] = QueueStore
        if config.negatives.fresh:
            mining = replace(self._selection, same_label=self._selection.same_label or self.labelled)
            passages, corpus = planner.source.corpus, None
            if passages and views == (passages.view,):
                corpus = CorpusIndex(
                    passages, queue.size, config.negatives.from_corpus, key_encoder.dim, config.seed, self.device
                )
            make_store = partial(
                MinedIndex,
                mining=mining,
                min_effect=config.negatives.min_effect,
                corpus=corpus,
                query_encoder=self.encoder,
                remake=partial(remake, size=1),
            )
        # Early drift cannot harm a loss that sees no stored feature, and measuring it would slow a short run.
        period, dense_start = config.refresh.every if policy else 1, not config.negatives.fresh
        schedule = MeasuringSchedule(config.staleness.every, self.steps, period, dense_start)
        return make_store(
            self.contrast,
            bucket,
            Refresher(policy, config.refresh.every, reencoder, self.temperature),
            views,
            eviction=self._eviction(),
            sample=queue.sample,
            decay=config.method.age_decay,
            schedule=schedule,
            groups=config.staleness.groups,
            content=None if planner.content is None else upload(planner.content, self.device),
            from_step=queue.from_step,
            offers=queue.offers,
            with_batch=config.method_part.traits.one_view,
        )

    def _warn_of_repeats(self) -> None:
        """Not for a bank or a mined index, which are meant to hold every sample."""
        queue, samples = self._config.queue, self._planner.source.size
        if queue.size > samples and not self._bank and not self._config.negatives.fresh:
            log.warning(
                "queue.size (%d) exceeds the %d training samples, so every query meets its own sample there. %s",
                queue.size,
                samples,
                "Those keys are masked." if queue.mask_same_id else "Set queue.mask_same_id=true to mask those keys.",
            )

    @cached_property
    def store(self) -> Store:
        if not self._config.stores_features:
            return Store(self.contrast)
        self._warn_of_repeats()
        if self._bank:
            return self._store((0,), self.encoder, shuffled=False)
        if self._config.method_part.traits.one_view:
            return self._store((0,), self.key_encoder.encoder, shuffled=self.momentum > 0)
        views = (0, 1) if self.symmetric and self.swapped is None else (1,)
        if len(views) == 2 and len(set(view_shapes(self._planner.source)[:2])) > 1:
            raise MocoError("method.symmetric stores the first two views in one queue, so they must have one size.")
        return self._store(views, self.key_encoder.encoder, shuffled=True)

    @cached_property
    def sides(self) -> Sides:
        if not self._config.stored_sides:
            return Sides()
        self._warn_of_repeats()
        key_encoder, has_momentum = self.key_encoder.encoder, self.momentum > 0
        stores = {side: self._store((side,), key_encoder, shuffled=has_momentum) for side in self._config.stored_sides}
        return Sides(stores, self.key_encoder if has_momentum else None)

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
