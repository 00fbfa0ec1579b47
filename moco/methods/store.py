"""Where a method gets its negatives: from the batch alone, from a queue, or from a bank. `mining.py` adds an index.

A store is used four times in a step:

    plan       on the host     which slots the new keys will take (those of the oldest), and what to refresh
    negatives  on the device   refresh, measure staleness, and offer what is stored
    enqueue    on the device   write the new keys
    note       on the host     record which samples those were

The host keeps the history, so that no decision waits for a GPU.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moco.data.draws import Stream, permutation
from moco.data.plan import Plan
from moco.distributed.collectives import gather, my_share
from moco.errors import MocoError
from moco.losses.candidates import Candidates, Tags
from moco.losses.stats import Metrics, matches
from moco.memory.bucket import Entries, FeatureBucket
from moco.memory.eviction import Eviction
from moco.memory.queue import Placement
from moco.memory.staleness import MeasuringSchedule, Present, measure_age, measure_drift
from moco.methods.batch import Array, Batch, Contrast
from moco.methods.refresh import Refresher, RefreshPlan, StoredViews
from moco.system.device import Stopwatch

FirstViews = Iterable[tuple[Plan, Tensor]]  # view 0 of every sample of a stage, made only if read
_COSTS = ("refresh_samples", "refresh_seconds", "staleness_seconds", "mined", "mined_from_corpus")


@dataclass
class StorePlan:
    """What the host decides for one store in one step."""

    priority: Array = None  # for a random choice of negatives
    order: Array = None  # the batch's keys in the order in which they are encoded; None: as they come
    tags: Array = None  # their ids, labels and step
    placement: Placement | None = None  # where they go
    refresh: RefreshPlan | None = None
    sample: Array = None  # the entries that `queue.sample` offers
    filled: Array = None  # how many of the offered rows hold a key; None: all
    size: Array = None  # how many keys the whole store holds, on logged steps
    started: bool = True  # whether the step has reached `queue.from_step`


class Store(nn.Module):
    """The interface, and the case of no store at all: a query's negatives are the batch's other keys."""

    def __init__(self, contrast: Contrast) -> None:
        super().__init__()
        self.contrast = contrast

    def negatives(self, batch: Batch, queries: Tensor, keys: Tensor | None) -> Candidates:
        """For this rank's queries and keys, each (B, D); a bank has no keys.

        A step's first call also refreshes the store and measures it. `candidates` is the same without that.
        """
        if self not in batch.updated:
            batch.updated.append(self)
            self.update(batch, queries, keys)
        return self.candidates(batch, keys)

    def update(self, batch: Batch, queries: Tensor, keys: Tensor | None) -> None:
        """Refresh what is stored and measure its staleness."""

    def candidates(self, batch: Batch, keys: Any) -> Candidates:
        priority = batch.store_plans[self].priority
        return self.contrast.candidates(batch, batch.all_rows(keys), batch.tags, priority=priority).without_own_sample()

    def enqueue(self, batch: Batch, keys: Tensor | Mapping[int, Tensor]) -> None:
        """This rank's keys (B, D), or those of each view. Every rank stores the keys of all."""

    def views_to_refresh(self, batch: Batch) -> StoredViews | None:
        """For the key pass to encode along with its own, into `batch.refreshed`."""
        return None

    # The rest runs on the host, and is as in `Method`.

    def begin_stage(self, step: int, first_views: FirstViews) -> None: ...

    def plan(self, plan: Plan) -> StorePlan:
        return StorePlan(priority=self.contrast.priority(plan.step, len(plan.ids)))

    def note(self, plan: Plan) -> Metrics:
        return {}

    def measures(self, step: int) -> bool:
        return False

    def why_eager(self) -> str | None:
        return None


class QueueStore(Store):
    """Keeps the keys of `views` in `bucket`: the newest, those that `eviction` spares, or as a bank one a sample.

    A step is offered `sample` of the entries, and their logits shrink by `decay` for each step of age. Drift is
    measured on `groups` BatchNorm groups when `schedule` says. `content` gives equal samples one id, for masking.
    Nothing is offered before `from_step`. `offers` may limit the entries to being positives, or negatives.
    `with_batch` puts the batch's own keys beside them, as if those had entered before the loss.
    """

    def __init__(
        self,
        contrast: Contrast,
        bucket: FeatureBucket,
        refresher: Refresher,
        views: Sequence[int],
        *,
        eviction: Eviction | None = None,
        sample: int | None = None,
        decay: float = 1.0,
        schedule: MeasuringSchedule,
        groups: int = 8,
        content: Tensor | None = None,
        from_step: int = 0,
        offers: str = "both",
        with_batch: bool = False,
    ) -> None:
        super().__init__(contrast)
        self.bucket, self.refresher, self.views, self.eviction = bucket, refresher, views, eviction
        self.sample = sample if sample and sample < bucket.size else None
        self.decay, self.schedule, self.groups = decay, schedule, groups
        self.from_step, self.offers, self.with_batch = from_step, offers, with_batch
        # One more row, so that the id −1 of an empty slot maps to −1.
        self.content = None if content is None else torch.cat([content, torch.full_like(content[:1], -1)])
        self.measuring, self._ever_enqueued = Stopwatch(bucket.device), False

    def update(self, batch: Batch, queries: Tensor, keys: Tensor | None) -> None:
        keys = None if keys is None else batch.all_rows(keys)
        planned, metrics = batch.store_plans[self], {}
        self.refresher.refresh(self.bucket, planned.refresh, batch, queries, keys)
        if batch.plan.eager and self.measures(batch.plan.step):
            positives = self.bucket.lookup(batch.plan.ids) if keys is None else keys
            present = self.refresher.present(batch, queries, positives)
            with self.measuring.running():
                metrics = self._measure_drift(batch, present)
        if self.eviction:
            batch.held[self.eviction] = self.refresher.present(batch, queries, keys)
        if batch.logged:
            own = matches(batch.ids, self.bucket.tags[0, self.bucket.waiting :]).float().mean()
            batch.store_metrics.append(metrics | {"own_sample_share": own / planned.size})

    def has_started(self, batch: Batch) -> bool:
        return batch.store_plans[self].started

    def candidates(self, batch: Batch, keys: Any) -> Candidates:
        if not self.has_started(batch):
            return self._no_candidates(batch) if keys is None else super().candidates(batch, keys)
        stored = self._stored(batch)
        return self._beside_keys(batch, stored, keys) if self.with_batch or self.offers != "both" else stored

    def _no_candidates(self, batch: Batch) -> Candidates:
        return self.contrast.candidates(batch, self.bucket.features[:0], batch.tags[:0])

    def _beside_keys(self, batch: Batch, stored: Candidates, keys: Tensor) -> Candidates:
        """The batch's keys come first. Unless they always count, they take only the role that the store does not."""
        count, as_positives, as_negatives = len(batch.ids), None, None
        if self.offers != "both":
            is_key = torch.arange(count + len(stored.labels), device=keys.device) < count
            offered = torch.ones_like(is_key) if self.with_batch else ~is_key
            as_positives, as_negatives = (offered, is_key) if self.offers == "positives" else (is_key, offered)
        return replace(
            stored,
            features=torch.cat([batch.all_rows(keys), stored.features]),
            tags=batch.tags + stored.tags,
            filled=None if stored.filled is None else stored.filled + count,
            offered=as_negatives,
            as_positives=as_positives,
            encoded=(batch.step - F.pad(stored.ages, (count, 0)), batch.step),
            weights=None if stored.weights is None else F.pad(stored.weights, (count, 0), value=1),
        ).without_own_sample()

    def _stored(self, batch: Batch) -> Candidates:
        bucket, planned = self.bucket, batch.store_plans[self]
        offered = slice(bucket.waiting, None)  # the rows before wait out `queue.delay`
        features, tags = bucket.features[offered], bucket.tags[:, offered]  # tags: id, label and step of encoding
        if planned.sample is not None:
            features, tags = features.index_select(0, planned.sample), tags.index_select(1, planned.sample)
        candidates = self.contrast.candidates(
            batch,
            features,
            self._tags(tags),
            filled=planned.filled,
            priority=planned.priority,
            encoded=(tags[2], batch.step),
        )
        if self.decay == 1:
            return candidates
        return replace(candidates, weights=(self.decay ** candidates.ages.double()).float())

    def enqueue(self, batch: Batch, keys: Tensor | Mapping[int, Tensor]) -> None:
        planned, self._ever_enqueued = batch.store_plans[self], True
        each = [batch.all_rows(own) for own in self._by_view(batch, keys)]
        arriving = torch.cat(each) if len(each) > 1 else each[0]
        if planned.order is not None:  # a BatchNorm group stays together, so that it can be encoded again
            arriving = arriving.index_select(0, planned.order)
        # On a GPU, divergence is noticed a few steps late. Until then it must not reach the store.
        arriving, placement = arriving.nan_to_num(0.0, 0.0, 0.0), planned.placement
        if self.eviction and self.bucket.written + len(arriving) > self.bucket.size:
            placement = self._evict(self.eviction, batch, arriving)
        self.bucket.write(arriving, planned.tags, placement)

    def own_features(self, batch: Batch) -> Tensor:
        """In a bank, the rows (B, D) of this rank's samples."""
        return self.bucket.features[batch.store_plans[self].placement.slots[batch.mine]]

    def views_to_refresh(self, batch: Batch) -> StoredViews | None:
        return self.refresher.views_for_key_pass(batch.store_plans[self].refresh)

    def _by_view(self, batch: Batch, keys: Tensor | Mapping[int, Tensor]) -> list[Tensor]:
        """Entries are encoded again from the views that the store is made for, so no other view may enter."""
        given = {self.views[0]: keys} if isinstance(keys, Tensor) else keys
        made = [(view, own) for of_encoder in batch.keys.values() for view, own in of_encoder.items()]
        if set(given) == set(self.views) and not any(own is given[v] for view, own in made for v in given if v != view):
            return [given[view] for view in self.views]
        if len(self.views) > 1:
            raise MocoError("With method.symmetric=true, `store.enqueue` takes both views' keys: {0: …, 1: …}.")
        raise MocoError(
            f"`store.enqueue` takes the keys of view {self.views[0]} alone. To store those of views 0 and 1, set "
            "method.symmetric=true."
        )

    def _evict(self, eviction: Eviction, batch: Batch, keys: Tensor) -> Placement:
        """In place of the planned placement, which overwrites the oldest keys."""
        if eviction not in batch.held:
            raise MocoError("queue.evict needs the method to call `store.negatives` before `store.enqueue`.")
        with self.refresher.clock.running():
            self._placement, encoded = eviction.place(self.bucket, self._arriving, keys, batch.held[eviction])
        self.refresher.samples += encoded
        return self._placement.to(self.bucket.device)

    def _tags(self, bucket_tags: Tensor) -> Tags:
        ids, labels = bucket_tags[0], bucket_tags[1]
        return Tags(ids if self.content is None else self.content[ids], labels)

    def _measure_drift(self, batch: Batch, present: Present) -> Metrics:
        return {**measure_drift(self.bucket, present, self.groups)}

    # The rest runs on the host.

    @torch.no_grad()
    def begin_stage(self, step: int, first_views: FirstViews) -> None:
        """A bank starts anew, from one pass over the stage's samples."""
        if self.bucket.address == "fifo":
            return
        self.bucket.clear()
        self.refresher.restart()
        encoder = self.refresher.reencoder.encoder
        for plan, inputs in first_views:
            features = gather(encoder.reencode(inputs, plan.seeds[0][my_share(len(plan.ids))], view=0))
            self.bucket.add(features, plan.ids, plan.step, labels=plan.labels, encoded=step - 1)

    def plan(self, plan: Plan) -> StorePlan:
        bucket, size = self.bucket, len(plan.ids)
        orders = [plan.shuffles.get(view, np.arange(size)) for view in self.views]
        each = [
            bucket.describe(plan.ids[order], plan.labels[order], plan.step, view)
            for view, order in zip(self.views, orders)
        ]
        self._arriving = Entries(np.concatenate([entries.table for entries in each]))
        self._placement = bucket.place_entries(self._arriving)
        width = self.sample or bucket.size
        count, keys = min(len(bucket), width), size if self.with_batch else 0
        planned = StorePlan(
            priority=self.contrast.priority(plan.step, keys + count, keys + width),
            tags=self._arriving.tags(),
            placement=self._placement,
            refresh=self.refresher.plan(bucket, plan),
            filled=np.array(count) if count < width else None,
            size=np.array(max(1, len(bucket))) if plan.logged else None,
        )
        if plan.step < self.from_step:
            planned.priority, planned.started = super().plan(plan).priority, False
        if plan.shuffles:
            planned.order = np.concatenate([order + index * size for index, order in enumerate(orders)])
        if self.sample:
            drawn = permutation(len(bucket), self.contrast.seed, Stream.SAMPLE, plan.step)[:width]
            planned.sample = np.sort(drawn) if count == width else np.arange(width)
        plan.eager |= self.measures(plan.step)
        return planned

    def note(self, plan: Plan) -> Metrics:
        if not self._ever_enqueued:
            raise MocoError("A method that takes `store` must call `store.enqueue(batch, keys)` in `after_step`.")
        bucket = self.bucket
        metrics: Metrics = {}
        if plan.logged:  # of what the loss saw, so before the new keys are noted
            with self.measuring.running(on_host=True):
                metrics |= measure_age(bucket, plan.step, histogram=self.measures(plan.step))
            metrics |= self.refresher.costs() | {"staleness_seconds": self.measuring.seconds}
            metrics["queue_fill"] = len(bucket.entries[bucket.counted]) / bucket.size
        bucket.note(self._arriving, self._placement)
        return metrics

    def measures(self, step: int) -> bool:
        return self.schedule.due(step)

    def why_eager(self) -> str | None:
        return f"{self.eviction.name} chooses on the host" if self.eviction else self.refresher.why_eager()

    def get_extra_state(self) -> dict[str, Any]:
        return self.refresher.state_dict() | {"staleness_seconds": self.measuring.seconds}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.refresher.load_state_dict(state)
        self.measuring = Stopwatch(self.bucket.device, state["staleness_seconds"])


def merge_metrics(each: Sequence[Metrics]) -> Metrics:
    """Of several stores: the sum of their costs, and the mean of the rest."""
    if len(each) == 1:
        return each[0]
    found: dict[str, list[Any]] = {}
    for metrics in each:
        for name, value in metrics.items():
            found.setdefault(name, []).append(value)
    return {name: sum(values) if name in _COSTS else sum(values) / len(values) for name, values in found.items()}
