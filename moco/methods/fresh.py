"""Fresh mining: a store as an index, which finds hard negatives that are then encoded as the queries are."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.data.plan import Plan
from moco.distributed.collectives import gather, my_share, total
from moco.losses.candidates import Candidates
from moco.losses.logits import products
from moco.losses.selection import Selection, Tags
from moco.losses.tally import Metrics
from moco.memory.staleness import Present, measure_drift
from moco.methods.batch import Batch
from moco.methods.replay import Remake
from moco.methods.store import Store
from moco.models.encoder import Encoder
from moco.system.device import upload

_SIMILARITIES = 1 << 22  # held at once


class FreshStore(Store):
    """`maintain` finds and encodes what `candidates` then offers beside the batch's keys, to every query.

    `mining` chooses each query's entries. `remake` makes the views of single entries, and `encoder` is the one that
    learns. The other arguments are a `Store`'s.
    """

    def __init__(self, *store: Any, mining: Selection, encoder: Encoder, remake: Remake, **options: Any) -> None:
        super().__init__(*store, **options)
        self.mining, self.remake = mining, remake
        self._learner = (encoder,)  # in a tuple, to stay out of this module's state
        self._contents = None if self.content is None else self.content.reshape(len(self.content), -1).cpu().numpy()
        self._mined: tuple[Tensor, Tags] | None = None  # from `maintain` to `add`

    def plan(self, plan: Plan) -> dict[str, Any]:
        planned = super().plan(plan)
        self._rows = np.arange(self.bucket.counted.start, self.bucket.counted.stop)
        if self.sample:
            self._rows = self._rows[planned["sample"][: len(self._rows)]]
        return planned

    def _content_of(self, ids: np.ndarray, views: np.ndarray | int) -> np.ndarray:
        return ids if self._contents is None else self._contents[ids, np.minimum(views, self._contents.shape[1] - 1)]

    def _distinct(self, slots: np.ndarray, batch: Batch, joined: bool) -> np.ndarray:
        """One slot for each content, the last encoded. Where the batch has `joined`, its own content needs none."""
        entries = self.bucket.entries[slots].columns
        newest = np.argsort(-entries.encoded, kind="stable")
        contents, first = np.unique(self._content_of(entries.ids, entries.views)[newest], return_index=True)
        in_batch = np.isin(contents, self._content_of(batch.plan.ids, self.views[-1])) & joined
        return slots[newest[first[~in_batch]]]

    def _tags(self, slots: np.ndarray) -> Tags:
        return self.tags_of(self.bucket.tags[:, upload(slots, self.bucket.device)])

    @torch.no_grad()
    def _hardest(self, queries: Tensor, keys: Tensor, anchors: Tags, features: Tensor, tags: Tags) -> Tensor:
        """(B, K): each query's choice among `features`."""
        each, positive, chosen = max(1, _SIMILARITIES // max(1, len(features))), (queries * keys).sum(1), []
        for rows in (slice(start, start + each) for start in range(0, len(queries), each)):
            chosen.append(self.mining.hardest(products(queries[rows], features), positive[rows], anchors[rows], tags))
        return torch.cat(chosen)

    def _encode(self, slots: np.ndarray, batch: Batch) -> Tensor:
        """With gradient, and written back. Repeats fill up whole batches, which ranks share as they do any other."""
        bucket, size = self.bucket, len(batch.ids)
        entries = bucket.entries[np.pad(slots, (0, -len(slots) % size), mode="edge")].columns
        origins = np.stack([entries.views, entries.steps, entries.groups * bucket.group_size + entries.positions], 1)
        learner, filler, view = self._learner[0], self.refresher.replay.encoder, self.views[-1]
        features, stored = [], []
        for part in np.split(origins, len(origins) // size):
            inputs, seeds = self.remake(part[my_share(size)])
            features.append(gather(learner(inputs, seeds, view, track=False)))
            stored.append(features[-1].detach() if filler is learner else gather(filler.again(inputs, seeds, view)))
        finite = torch.cat(stored)[: len(slots)].nan_to_num(0.0, 0.0, 0.0)
        bucket.rewrite(upload(slots, bucket.device), finite, batch.step)
        bucket.note_refresh(slots, batch.plan.step)
        return torch.cat(features)[: len(slots)]

    def maintain(self, batch: Batch, queries: Tensor, keys: Tensor | None, riders: Tensor | None = None) -> Metrics:
        metrics, bucket = super().maintain(batch, queries, keys, riders), self.bucket
        slots = self._distinct(self._rows, batch, joined=keys is not None)
        own = bucket.lookup(batch.plan.ids[batch.mine]) if keys is None else keys[batch.mine]
        index = bucket.features.index_select(0, upload(slots, bucket.device))
        chosen = self._hardest(queries, own, batch.tags[batch.mine], index, self._tags(slots))
        slots = slots[total(chosen.any(0).int()).cpu().numpy() > 0]
        entries = bucket.entries[slots].columns
        slots = slots[np.argsort(entries.views, kind="stable")]
        self._mined = self._encode(slots, batch) if len(slots) else index[:0].requires_grad_(), self._tags(slots)
        age = {"mined_age": float(batch.plan.step - entries.encoded.mean())} if len(slots) else {}
        return metrics | age | {"mined": len(slots)}

    def _measure(self, batch: Batch, present: Present) -> Metrics:
        return {**measure_drift(self.bucket, present, self.groups, partial(self._recall, batch, present))}

    def _recall(self, batch: Batch, present: Present, slots: np.ndarray, fresh: Tensor) -> dict[str, float]:
        """Of what mining would choose among these slots were they `fresh`, the share that it does choose."""
        distinct, device = self._distinct(slots, batch, joined=self.bucket.address == "fifo"), self.bucket.device
        rows = upload(np.searchsorted(slots, distinct), device)
        found, wanted = (
            self._hardest(present.queries, present.keys, batch.tags, features, self._tags(distinct))
            for features in (self.bucket.features[upload(distinct, device)], fresh[rows])
        )
        return {"index_recall": float((found & wanted).sum() / wanted.sum())} if wanted.any() else {}

    def candidates(self, batch: Batch, keys: Any, mask_own: bool = False) -> Candidates:
        assert self._mined, "`maintain` comes first."
        mined = self.contrast.candidates(batch, *self._mined, mask_own)
        if keys is None:
            return mined
        beside = self.contrast.candidates(batch, keys, batch.tags, mask_own=True)
        return replace(beside, features=torch.cat([keys, mined.features]), tags=batch.tags + mined.tags)

    def add(self, batch: Batch, features: dict[int, Tensor]) -> None:
        self._mined = None
        super().add(batch, features)

    def obstacle(self) -> str | None:
        return "fresh negatives are chosen on the device, and their views made on the host"
