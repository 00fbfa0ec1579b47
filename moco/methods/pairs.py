"""Methods in which one side of a pair must pick the other: SimCSE, multiple-negatives ranking and CLIP."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moco.data.plan import Plan
from moco.distributed.collectives import gather
from moco.errors import MocoError
from moco.losses.candidates import Candidates, Tags
from moco.losses.in_batch import against_given, clip_loss, in_batch
from moco.methods.batch import Batch, Contrast
from moco.methods.method import Method, Outcome
from moco.methods.mining import MinedIndex
from moco.methods.moco import KeyEncoder
from moco.methods.store import QueueStore
from moco.models.encoder import Encoder


@dataclass(frozen=True)
class Sides:
    stores: dict[int, QueueStore] = field(default_factory=dict)  # for side 0, side 1 or both
    key_encoder: KeyEncoder | None = None  # fills them; None: the encoder's own features do


class TwoSided(Method):
    """Side 0 is the first view, and picks from side 1: the second view and any third. With `both_ways`, also back.

    Beside a queue of momentum keys, the batch's candidates are momentum keys too, so that a positive is made as its
    negatives were. In every other case the batch's candidates have gradient.
    """

    def __init__(self, encoder: Encoder, contrast: Contrast, sides: Sides, both_ways: bool, view_count: int) -> None:
        super().__init__(encoder, contrast)
        self.stores = nn.ModuleDict({str(side): store for side, store in sides.stores.items()})
        self.key_encoder, self._store_of = sides.key_encoder, sides.stores
        self._views_of = {1: range(1, view_count)} | ({0: range(1)} if both_ways else {})  # for each side picked from
        self._with_gradient: list[int] = []  # views that are candidates
        key_views = set(sides.stores)
        for side, views in self._views_of.items():
            if sides.key_encoder and side in sides.stores and not isinstance(sides.stores[side], MinedIndex):
                key_views.update(views)
            else:
                self._with_gradient += views
        self.views = sorted({*(1 - side for side in self._views_of), *self._with_gradient})
        self.key_views = sorted(key_views) if sides.key_encoder else ()

    def contrast_sides(self, batch: Batch) -> tuple[dict[int, Tensor], dict[int, Candidates], dict[int, Tensor]]:
        """This rank's projections of each view, the candidates of each side, and this rank's keys to enqueue."""
        if self.key_encoder:
            self.key_encoder.start(batch)
        queries = {view: self.encode(batch, view) for view in self.views}
        features = {view: gather(queries[view]) for view in self._with_gradient}
        if self.key_encoder:
            keys = {view: self.key_encoder(batch, view) for view in self.key_views}
            features = {view: batch.all_rows(own) for view, own in keys.items()} | features
        else:
            keys = {side: batch.own_rows(features[side].detach()) for side in self._store_of}
        for side, store in self._store_of.items():
            store.update(batch, queries[1 - side], keys[side])
        return queries, {side: self._candidates(batch, side, features) for side in self._views_of}, keys

    def _candidates(self, batch: Batch, side: int, features: dict[int, Tensor]) -> Candidates:
        parts, tags, filled = [features[view] for view in self._views_of[side]], batch.tags, None
        if len(parts) > 1:
            tags = tags + Tags(batch.planned["third"], torch.full_like(tags.labels, -1))
        if side in self._store_of:
            stored = self._store_of[side].candidates(batch, None)
            filled = None if stored.filled is None else stored.filled + len(tags.labels)
            parts, tags = [*parts, stored.features], tags + stored.tags
        return self.in_batch(batch, torch.cat(parts), tags, filled=filled, priority=batch.planned["priorities"][side])

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        if self.key_encoder:
            self.key_encoder.momentum_update()
        for side, store in self._store_of.items():
            store.enqueue(batch, outcome.stored[side])

    def plan(self, plan: Plan) -> dict[str, Any]:
        priorities = {}
        for side, views in self._views_of.items():
            store = self._store_of.get(side)
            stored = 0 if store is None or plan.step < store.from_step else store.sample or store.bucket.size
            priorities[side] = self.contrast.priority(plan.step, len(views) * len(plan.ids) + stored)
        return {"third": np.full_like(plan.content, -1) if plan.third is None else plan.third, "priorities": priorities}


class Pairs(TwoSided):
    """With `has_negatives`, view 2 is the sample's own hard negative. With `given_only`, those are the only ones."""

    def __init__(
        self,
        encoder: Encoder,
        contrast: Contrast,
        temperature: float,
        has_negatives: bool,
        given_only: bool,
        sides: Sides,
        symmetric: bool,
    ) -> None:
        super().__init__(encoder, contrast, sides, symmetric, view_count=3 if has_negatives else 2)
        if given_only and not has_negatives:
            raise MocoError("negatives.strategy=given needs data with negatives of its own (see columns.negative).")
        self.temperature, self.given_only = temperature, given_only

    def forward(self, batch: Batch) -> Outcome:
        queries, candidates, keys = self.contrast_sides(batch)
        if self.given_only:
            loss = against_given(queries[0], candidates[1], len(batch.ids), self.temperature)
        else:
            loss = in_batch(queries[0], candidates[1], self.temperature)
        if 0 in candidates:
            loss = loss + in_batch(queries[1], candidates[0], self.temperature)
        return Outcome(loss, stored=keys)


class Clip(TwoSided):
    """Images pick their captions and captions their images, at a learnt temperature."""

    def __init__(
        self, encoder: Encoder, contrast: Contrast, temperature: float, device: torch.device, sides: Sides
    ) -> None:
        super().__init__(encoder, contrast, sides, both_ways=True, view_count=2)
        self.log_scale = nn.Parameter(torch.tensor(-math.log(temperature), device=device))

    def forward(self, batch: Batch) -> Outcome:
        queries, candidates, keys = self.contrast_sides(batch)
        loss = clip_loss(queries[0], queries[1], self.log_scale, (candidates[0], candidates[1]))
        return Outcome(loss, {"temperature": (-self.log_scale.detach()).exp()}, keys)

    @torch.no_grad()
    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        super().after_step(batch, outcome)
        # Clamping in the forward pass instead would cut the gradient once past the bound.
        self.log_scale.clamp_(0, math.log(100))
