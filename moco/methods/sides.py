"""Methods in which one side of a pair picks the other, and the stores that either side may have."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moco.data.plan import Plan
from moco.distributed.collectives import gather
from moco.losses.candidates import Candidates
from moco.losses.selection import Tags
from moco.losses.tally import Metrics
from moco.methods.batch import Batch
from moco.methods.contrast import Contrast
from moco.methods.keys import KeyEncoder
from moco.methods.method import Method, Outcome
from moco.methods.store import Store
from moco.models.encoder import Encoder

_COSTS = ("refresh_samples", "refresh_seconds", "staleness_seconds", "mined")


@dataclass(frozen=True)
class Sides:
    stores: dict[int, Store] = field(default_factory=dict)  # for side 0, side 1 or both
    key_encoder: KeyEncoder | None = None  # fills them; None: the encoder's own features do
    fresh: bool = False  # whether they are only an index


def _merged(each: Iterable[Metrics]) -> Metrics:
    """Of all stores: the sum of what they cost, and the mean of the rest."""
    found: dict[str, list[Any]] = {}
    for metrics in each:
        for name, value in metrics.items():
            found.setdefault(name, []).append(value)
    return {name: sum(values) if name in _COSTS else sum(values) / len(values) for name, values in found.items()}


class TwoSided(Method):
    """Side 0 is the first view, and picks from side 1: the second view and any third. With `both_ways`, and back.

    Stale keys of a momentum encoder are joined by that encoder's keys of the batch, so that a positive is as old as
    its rivals. In every other case the batch's own candidates have gradient.
    """

    def __init__(self, encoder: Encoder, contrast: Contrast, sides: Sides, both_ways: bool, view_count: int) -> None:
        super().__init__(encoder, contrast)
        self.stores = nn.ModuleDict({str(side): store for side, store in sides.stores.items()})
        self.key_encoder, self._sides = sides.key_encoder, sides
        self._picked = {1: range(1, view_count)} | ({0: range(1)} if both_ways else {})  # the views of each side
        lagging = [*sides.stores] if sides.key_encoder and not sides.fresh else []
        self._learning = [view for side, views in self._picked.items() if side not in lagging for view in views]
        self.views = sorted({*(1 - side for side in self._picked), *self._learning})
        if sides.key_encoder:
            self.key_views = sorted({*sides.stores, *(view for side in lagging for view in self._picked[side])})

    def plan(self, plan: Plan) -> dict[str, Any]:
        planned: dict[str, Any] = {"third": np.full_like(plan.content, -1) if plan.third is None else plan.third}
        for side, views in self._picked.items():
            store = self._sides.stores.get(side)
            width = len(views) * len(plan.ids) + (0 if store is None else store.sample or store.bucket.size)
            own = {} if store is None else store.plan(plan)
            planned[f"side {side}"] = own | self.contrast.plan(plan.step, width)
        return planned

    def _stores(self, batch: Batch) -> Iterator[tuple[int, Store, Batch]]:
        for side, store in self._sides.stores.items():
            yield side, store, replace(batch, planned=batch.planned[f"side {side}"])

    def _candidates(self, batch: Batch, side: int, features: dict[int, Tensor]) -> Candidates:
        views, tags = self._picked[side], batch.tags
        if len(views) > 1:
            tags = tags + Tags(batch.planned["third"], torch.full_like(tags.labels, -1))
        batch, parts, filled = replace(batch, planned=batch.planned[f"side {side}"]), [features[v] for v in views], None
        if side in self._sides.stores:
            stored = self._sides.stores[side].candidates(batch, None)
            filled = None if stored.filled is None else stored.filled + len(tags.labels)
            parts, tags = [*parts, stored.features], tags + stored.tags
        return self.in_batch(batch, torch.cat(parts), tags, filled=filled)

    def contenders(self, batch: Batch) -> tuple[dict[int, Tensor], dict[int, Candidates], Metrics, dict[int, Tensor]]:
        """This rank's projections of each view, the candidates of each side, and an outcome's metrics and `stored`."""
        key_pass = self.key_encoder and self.key_encoder(batch)
        own = {view: self.encode(batch, view) for view in self.views}
        features = {view: gather(own[view]) for view in self._learning}
        keys = stored = {view: value.detach() for view, value in features.items()}
        if key_pass:
            keys, stored, _ = key_pass()
        metrics = _merged(store.maintain(part, own[1 - side], keys[side]) for side, store, part in self._stores(batch))
        return own, {side: self._candidates(batch, side, keys | features) for side in self._picked}, metrics, stored

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        if self.key_encoder:
            self.key_encoder.follow()
        for _, store, part in self._stores(batch):
            store.add(part, outcome.stored)

    def note(self, plan: Plan) -> Metrics:
        return _merged(store.note(plan) for store in self._sides.stores.values())

    def measures(self, step: int) -> bool:
        return any(store.measures(step) for store in self._sides.stores.values())

    def obstacle(self) -> str | None:
        obstacles = (store.obstacle() for store in self._sides.stores.values())
        return super().obstacle() or next(filter(None, obstacles), None)
