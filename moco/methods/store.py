"""A feature bucket at work in training: filled, refreshed, measured and offered as negatives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.data.draws import Stream, permutation
from moco.data.plan import Plan
from moco.distributed.collectives import gather, my_share
from moco.losses.candidates import Candidates
from moco.losses.selection import Tags
from moco.losses.tally import Metrics, matches
from moco.memory.bucket import Entries, FeatureBucket
from moco.memory.staleness import Present, measure_age, measure_drift
from moco.methods.batch import Batch
from moco.methods.contrast import Contrast
from moco.methods.keys import Riders
from moco.methods.method import Cover
from moco.methods.negatives import Negatives
from moco.methods.refresher import Refresher
from moco.system.device import Stopwatch

_EARLY = {factor << power for factor in (2, 3) for power in range(30)}  # 2, 3, 4, 6, 8, 12, …


class Store(Negatives):
    """It keeps the features of `views`. Each step is offered `sample` of the entries.

    Their logits shrink by `decay` for each step of age. Drift and harm are measured on `groups` groups, each `every`
    steps. `content` is a `Planner`'s, on the device.
    """

    def __init__(
        self,
        contrast: Contrast,
        bucket: FeatureBucket,
        refresher: Refresher,
        views: Sequence[int],
        *,
        sample: int | None = None,
        decay: float = 1.0,
        every: int = 0,
        groups: int = 8,
        content: Tensor | None = None,
    ) -> None:
        super().__init__(contrast)
        self.bucket, self.refresher, self.views = bucket, refresher, views
        self.sample = sample if sample and sample < bucket.size else None
        self.decay, self.every, self.groups = decay, every, groups
        # The last row answers for id −1, which is no sample.
        self.content = None if content is None else torch.cat([content, torch.full_like(content[:1], -1)])
        self.measuring = Stopwatch(bucket.device)

    @torch.no_grad()
    def fill(self, cover: Cover, encoded: int) -> None:
        """Start anew from these views, dated to the step `encoded`."""
        self.bucket.clear()
        self.refresher.restart()
        for plan, views in cover:
            features = gather(self.refresher.replay.encoder.again(views, plan.seeds[0][my_share(len(plan.ids))], 0))
            self.bucket.add(features, plan.ids, plan.step, labels=plan.labels, encoded=encoded)

    def plan(self, plan: Plan) -> dict[str, Any]:
        bucket, orders = self.bucket, [(view, plan.shuffles.get(view, slice(None))) for view in self.views]
        parts = [bucket.describe(plan.ids[order], plan.labels[order], plan.step, view) for view, order in orders]
        entries = Entries(np.concatenate([part.table for part in parts]))
        self._arriving = entries, bucket.place_entries(entries)
        width = self.sample or bucket.size
        count = min(len(bucket), width)
        planned = {"tags": entries.tags(), "placement": self._arriving[1], "refresh": self.refresher.plan(bucket, plan)}
        if count < width:
            planned["filled"] = np.array(count)
        if self.sample:
            drawn = permutation(len(bucket), self.contrast.seed, Stream.SAMPLE, plan.step)[:width]
            planned["sample"] = np.sort(drawn) if count == width else np.arange(width)
        if plan.logged:
            planned["stored"] = np.array(max(1, len(bucket)))
        plan.eager |= self.measures(plan.step)
        return planned | self.contrast.plan(plan.step, count, width)

    def riders(self, batch: Batch) -> Riders | None:
        return self.refresher.riders(batch)

    def maintain(self, batch: Batch, queries: Tensor, keys: Tensor | None, riders: Tensor | None = None) -> Metrics:
        bucket = self.bucket
        metrics: Metrics = {}
        self.refresher.refresh(bucket, batch, queries, keys, riders)
        if batch.plan.eager and self.measures(batch.plan.step):
            positives = bucket.lookup(batch.plan.ids) if keys is None else keys
            present = Present(
                batch.plan.step, self.refresher.replay, gather(queries.detach()), positives, self.refresher.temperature
            )
            with self.measuring.running():
                metrics |= self._measure(batch, present)
        if batch.logged:
            own = matches(batch.ids, bucket.tags[0, bucket.waiting :]).float().mean()
            metrics["own_sample_share"] = own / batch.planned["stored"]
        return metrics

    def _measure(self, batch: Batch, present: Present) -> Metrics:
        return {**measure_drift(self.bucket, present, self.groups)}

    def tags_of(self, tags: Tensor) -> Tags:
        """From columns of the bucket's own."""
        return Tags(tags[0] if self.content is None else self.content[tags[0]], tags[1])

    def candidates(self, batch: Batch, keys: Any, mask_own: bool = False) -> Candidates:
        bucket, rows = self.bucket, batch.planned.get("sample")
        features, tags = bucket.features[bucket.waiting :], bucket.tags[:, bucket.waiting :]
        if rows is not None:
            features, tags = features.index_select(0, rows), tags.index_select(1, rows)
        candidates = self.contrast.candidates(
            batch,
            features,
            self.tags_of(tags),
            mask_own,
            filled=batch.planned.get("filled"),
            encoded=(tags[2], batch.step),
        )
        return (
            candidates
            if self.decay == 1
            else replace(candidates, weights=(self.decay ** candidates.ages.double()).float())
        )

    def add(self, batch: Batch, features: dict[int, Tensor]) -> None:
        # On a GPU, divergence is noticed a few steps late. Until then it must not reach the store.
        finite = torch.cat([features[view] for view in self.views]).nan_to_num_(0.0, 0.0, 0.0)
        self.bucket.write(finite, batch.planned["tags"], batch.planned["placement"])

    def note(self, plan: Plan) -> Metrics:
        bucket = self.bucket
        metrics: Metrics = {}
        if plan.logged:  # of what the loss saw, so before the new keys are noted
            with self.measuring.running(on_host=True):
                metrics |= measure_age(bucket, plan.step, histogram=self.measures(plan.step))
            metrics |= self.refresher.costs() | {"staleness_seconds": self.measuring.seconds}
            metrics["queue_fill"] = len(bucket.entries[bucket.counted]) / bucket.size
        bucket.note(*self._arriving)
        return metrics

    def measures(self, step: int) -> bool:
        """Also more often before the first period ends: the encoder never moves faster than then."""
        done = step + 1
        return self.every > 0 and (done % self.every == 0 or (done < self.every and done in _EARLY))

    def obstacle(self) -> str | None:
        return self.refresher.obstacle()

    def get_extra_state(self) -> dict[str, Any]:
        return self.refresher.state_dict() | {"staleness_seconds": self.measuring.seconds}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.refresher.load_state_dict(state)
        self.measuring = Stopwatch(self.bucket.device, state["staleness_seconds"])
