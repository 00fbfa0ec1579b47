"""Fresh mining: the store is only an index. It finds hard negatives, which are then encoded now, with gradient."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moco.data.draws import Stream, hashed, permutation
from moco.data.plan import Plan
from moco.data.source import Items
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


class CorpusIndex(nn.Module):
    """Features of passages that no training row has. `pace` of them enter in each step, and the newest `size` stay."""

    features: Tensor

    def __init__(self, passages: Items, size: int, pace: int, dim: int, seed: int, device: torch.device) -> None:
        super().__init__()
        self.passages, self.seed, self.size = passages, seed, min(size, passages.count)
        self.pace, self.order = min(pace, self.size), permutation(passages.count, seed, Stream.CORPUS)
        self.register_buffer("features", torch.zeros(self.size, dim, device=device))

    def passages_at(self, slots: np.ndarray, entered: int) -> np.ndarray:
        """What these slots hold once `entered` passages have come in, each to the slot after the last one's."""
        turns = entered - 1 - (entered - 1 - slots) % self.size
        return self.order[turns % len(self.order)]

    def make(self, step: int, passages: np.ndarray) -> tuple[Tensor, np.ndarray]:
        return self.passages.read(passages), hashed(self.seed, Stream.CORPUS, step, passages)


class MinedIndex(QueueStore):
    """Every query's negatives are the batch's keys and all that any query has mined.

    `mining` chooses each query's entries, `remake` makes the views of single entries, and `query_encoder` encodes them.
    A query whose choice would take less than `min_effect` from its positive's probability mines nothing.
    """

    def __init__(
        self,
        *store: Any,
        mining: Selection,
        min_effect: float,
        corpus: CorpusIndex | None,
        query_encoder: Encoder,
        remake: Remake,
        **options: Any,
    ) -> None:
        super().__init__(*store, **options)
        self.mining, self.min_effect, self.corpus, self.remake = mining, min_effect, corpus, remake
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
        index, tags = bucket.features.index_select(0, upload(slots, bucket.device)), self._tags_at(slots)
        if self.corpus:
            passages = self._advance(self.corpus, batch)
            index, tags = torch.cat([index, passages]), tags + self._unknown(len(passages))
        positives = bucket.lookup(batch.plan.ids[batch.mine]) if keys is None else keys
        chosen = self._hardest(queries, positives, batch.tags[batch.mine], index, tags)
        if self.min_effect:
            chosen &= self._effect(batch, queries, positives, keys, index, chosen)[:, None] >= self.min_effect
        wanted, of_corpus = np.split(total(chosen.any(0).int()).cpu().numpy() > 0, [len(slots)])
        slots = slots[wanted]
        entries = bucket.entries[slots].columns
        slots = slots[np.argsort(entries.views, kind="stable")]
        features = self._encode(slots, batch) if len(slots) else index[:0].requires_grad_()
        tags, metrics = self._tags_at(slots), {"mined": float(len(slots) + of_corpus.sum())}
        if len(slots):
            metrics["mined_age"] = float(batch.plan.step - entries.encoded.mean())
        if self.corpus:
            metrics["mined_from_corpus"] = float(of_corpus.sum())
            if of_corpus.any():
                passages = self._encode_corpus(self.corpus, np.flatnonzero(of_corpus), batch, gradient=True)
                features, tags = torch.cat([features, passages]), tags + self._unknown(len(passages))
        batch.held[self] = self.contrast.candidates(batch, features, tags)
        batch.store_metrics.append({**metrics})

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

    @torch.no_grad()
    def _effect(
        self, batch: Batch, queries: Tensor, positives: Tensor, keys: Tensor | None, index: Tensor, chosen: Tensor
    ) -> Tensor:
        """(B,): the positive's softmax probability within the batch, less that beside the chosen entries as stored.

        It is small where the batch alone is hard, as early in training, and where even the hardest entry is easy.
        """
        temperature, columns = self.refresher.temperature, chosen.any(0)
        positive = (queries * positives).sum(1, keepdim=True) / temperature
        mined = (products(queries, index[columns]) / temperature).masked_fill(~chosen[:, columns], -math.inf)
        within = positive
        if keys is not None:
            others = self.contrast.candidates(batch, batch.all_rows(keys), batch.tags).without_own_sample()
            logits = products(queries, others.features) / temperature
            within = torch.cat([positive, logits.masked_fill(~others.allowed, -math.inf)], 1)
        return within.softmax(1)[:, 0] - torch.cat([within, mined], 1).softmax(1)[:, 0]

    def _shares(self, rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
        """This rank's part of `rows`, a batch of `size` at a time. Repeats fill it up to what the encoder needs."""
        mine = my_share(size)
        share = mine.stop - mine.start
        for start in range(mine.start, mine.start + len(rows), size):
            needed = self._query_encoder[0].rows_for(min(share, len(rows) - start), share)
            yield rows[np.minimum(np.arange(start, start + needed), len(rows) - 1)]

    def _encode_rows(self, rows: np.ndarray, make: Remake, size: int, gradient: bool) -> tuple[Tensor, Tensor]:
        """Their features, with gradient if asked for, and what the index is to hold for them. The ranks share them."""
        query_encoder, key_encoder, view = self._query_encoder[0], self.refresher.reencoder.encoder, self.views[-1]
        share, features, keys = len(range(size)[my_share(size)]), [], []

        def gathered(own: Tensor) -> Tensor:
            return gather(F.pad(own, (0, 0, 0, share - len(own))))

        for inputs, seeds in map(make, self._shares(rows, size)):
            if gradient:
                features.append(gathered(query_encoder(inputs, seeds, view, appended=len(inputs))))
            if gradient and key_encoder is query_encoder:
                keys.append(features[-1].detach())
            else:
                keys.append(gathered(key_encoder.reencode(inputs, seeds, view)))
        return torch.cat(features or keys)[: len(rows)], torch.cat(keys)[: len(rows)].nan_to_num(0.0, 0.0, 0.0)

    def _encode(self, slots: np.ndarray, batch: Batch) -> Tensor:
        """With gradient. The index is refreshed too."""
        bucket = self.bucket
        entries = bucket.entries[slots].columns
        origins = np.stack([entries.views, entries.steps, entries.groups * bucket.group_size + entries.positions], 1)
        features, keys = self._encode_rows(origins, self.remake, len(batch.ids), gradient=True)
        bucket.rewrite(upload(slots, bucket.device), keys, batch.step)
        bucket.note_refresh(slots, batch.plan.step)
        return features

    def _entered(self, corpus: CorpusIndex, batch: Batch) -> int:
        return (batch.plan.step + 1 - self.from_step) * corpus.pace

    def _advance(self, corpus: CorpusIndex, batch: Batch) -> Tensor:
        """Let this step's passages in, and return the features of all that are in."""
        entered = self._entered(corpus, batch)
        self._encode_corpus(corpus, np.arange(entered - corpus.pace, entered) % corpus.size, batch, gradient=False)
        self.refresher.samples += corpus.pace
        return corpus.features[:entered]

    def _encode_corpus(self, corpus: CorpusIndex, slots: np.ndarray, batch: Batch, gradient: bool) -> Tensor:
        passages, make = corpus.passages_at(slots, self._entered(corpus, batch)), partial(corpus.make, batch.plan.step)
        features, keys = self._encode_rows(passages, make, len(batch.ids), gradient)
        corpus.features[upload(slots, keys.device)] = keys
        return features

    def _unknown(self, count: int) -> Tags:
        """Tags that match nothing: a passage of the corpus answers no training question."""
        return self._tags(self.bucket.tags.new_full((2, count), -1))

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
