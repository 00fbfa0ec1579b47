"""Fresh mining: the store is only an index. It finds hard negatives, which are then encoded now, with gradient."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.data.plan import Plan
from moco.distributed.collectives import gather, my_share, total
from moco.losses.candidates import Candidates, Selection, Tags
from moco.losses.logits import products
from moco.losses.stats import Metrics
from moco.losses.tiles import row_blocks
from moco.memory.staleness import Present, measure_drift
from moco.methods.batch import Batch
from moco.methods.refresh import Remake
from moco.methods.store import QueueStore, StorePlan
from moco.models.encoder import Encoder
from moco.system.device import upload


class MinedIndex(QueueStore):
    """Every query's negatives are the batch's keys and all that any query has mined.

    `mining` chooses each query's entries, `remake` makes the views of single entries, and `query_encoder` encodes them.
    """

    def __init__(self, *store: Any, mining: Selection, query_encoder: Encoder, remake: Remake, **options: Any) -> None:
        super().__init__(*store, **options)
        self.mining, self.remake = mining, remake
        self._query_encoder = (query_encoder,)  # in a tuple, to stay out of this module's state
        self._contents = None if self.content is None else self.content.reshape(len(self.content), -1).cpu().numpy()

    def update(self, batch: Batch, queries: Tensor, keys: Tensor | None) -> None:
        super().update(batch, queries, keys)
        if not self.has_started(batch):
            batch.held[self] = self._no_candidates(batch)
            batch.store_metrics.append({"mined": 0})
            return
        bucket = self.bucket
        slots = self._distinct(self._offered, batch, skip_batch=keys is not None)
        positives = bucket.lookup(batch.plan.ids[batch.mine]) if keys is None else keys
        index = bucket.features.index_select(0, upload(slots, bucket.device))
        chosen = self._hardest(queries, positives, batch.tags[batch.mine], index, self._tags_at(slots))
        slots = slots[total(chosen.any(0).int()).cpu().numpy() > 0]
        entries = bucket.entries[slots].columns
        slots = slots[np.argsort(entries.views, kind="stable")]
        features = self._encode(slots, batch) if len(slots) else index[:0].requires_grad_()
        batch.held[self] = self.contrast.candidates(batch, features, self._tags_at(slots))
        metrics: Metrics = {"mined": len(slots)}
        if len(slots):
            metrics["mined_age"] = float(batch.plan.step - entries.encoded.mean())
        batch.store_metrics.append(metrics)

    def candidates(self, batch: Batch, keys: Any) -> Candidates:
        mined = batch.held[self]
        if keys is None:
            return mined
        features = torch.cat([batch.all_rows(keys), mined.features])
        return replace(mined, features=features, tags=batch.tags + mined.tags).without_own_sample()

    def plan(self, plan: Plan) -> StorePlan:
        planned = super().plan(plan)
        self._offered = np.arange(self.bucket.counted.start, self.bucket.counted.stop)
        if self.sample:
            self._offered = self._offered[planned.sample[: len(self._offered)]]
        return planned

    def why_eager(self) -> str | None:
        return "fresh negatives are chosen on the device, and their views made on the host"

    def _content_of(self, ids: np.ndarray, views: np.ndarray | int) -> np.ndarray:
        return ids if self._contents is None else self._contents[ids, np.minimum(views, self._contents.shape[1] - 1)]

    def _distinct(self, slots: np.ndarray, batch: Batch, skip_batch: bool) -> np.ndarray:
        """One slot for each content, the last encoded. With `skip_batch`, none for content that the batch has."""
        entries = self.bucket.entries[slots].columns
        newest = np.argsort(-entries.encoded, kind="stable")
        contents, first = np.unique(self._content_of(entries.ids, entries.views)[newest], return_index=True)
        if skip_batch:
            first = first[~np.isin(contents, self._content_of(batch.plan.ids, self.views[-1]))]
        return slots[newest[first]]

    def _tags_at(self, slots: np.ndarray) -> Tags:
        return self._tags(self.bucket.tags[:, upload(slots, self.bucket.device)])

    @torch.no_grad()
    def _hardest(self, queries: Tensor, keys: Tensor, own: Tags, features: Tensor, tags: Tags) -> Tensor:
        """(B, K): each query's choice among `features`."""
        positive, chosen = (queries * keys).sum(1), []
        for rows in row_blocks(len(queries), len(features)):
            chosen.append(self.mining.hardest(products(queries[rows], features), positive[rows], own[rows], tags))
        return torch.cat(chosen)

    def _encode(self, slots: np.ndarray, batch: Batch) -> Tensor:
        """With gradient. The index is refreshed too. Repeats pad the slots to whole batches, which the ranks share."""
        bucket, size, view = self.bucket, len(batch.ids), self.views[-1]
        entries = bucket.entries[np.pad(slots, (0, -len(slots) % size), mode="edge")].columns
        origins = np.stack([entries.views, entries.steps, entries.groups * bucket.group_size + entries.positions], 1)
        query_encoder, key_encoder = self._query_encoder[0], self.refresher.reencoder.encoder
        features, keys = [], []
        for part in np.split(origins, len(origins) // size):
            inputs, seeds = self.remake(part[my_share(size)])
            features.append(gather(query_encoder(inputs, seeds, view, track=False)))
            if key_encoder is query_encoder:
                keys.append(features[-1].detach())
            else:
                keys.append(gather(key_encoder.reencode(inputs, seeds, view)))
        finite = torch.cat(keys)[: len(slots)].nan_to_num(0.0, 0.0, 0.0)
        bucket.rewrite(upload(slots, bucket.device), finite, batch.step)
        bucket.note_refresh(slots, batch.plan.step)
        return torch.cat(features)[: len(slots)]

    def _measure_drift(self, batch: Batch, present: Present) -> Metrics:
        return {**measure_drift(self.bucket, present, self.groups, partial(self._recall, batch, present))}

    def _recall(self, batch: Batch, present: Present, slots: np.ndarray, fresh: Tensor) -> dict[str, float]:
        """Of what mining would choose among these slots if they were `fresh`, the share that it does choose."""
        distinct, device = self._distinct(slots, batch, skip_batch=self.bucket.address == "fifo"), self.bucket.device
        rows = upload(np.searchsorted(slots, distinct), device)
        found, wanted = (
            self._hardest(present.queries, present.keys, batch.tags, features, self._tags_at(distinct))
            for features in (self.bucket.features[upload(distinct, device)], fresh[rows])
        )
        return {"index_recall": float((found & wanted).sum() / wanted.sum())} if wanted.any() else {}
