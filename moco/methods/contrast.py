"""The negatives settings, applied in the same way for every loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moco.config.schema import Config
from moco.data.batches import Batch
from moco.data.draws import Stream, permutation
from moco.device import upload
from moco.distributed.collectives import gather, total, world_size
from moco.losses.infonce import info_nce_terms
from moco.losses.logits import anchor_losses, spread
from moco.losses.selection import Selection, Tags
from moco.methods.tally import Metrics, Tally

Term = tuple[Tensor, Metrics]  # a loss and what to log with it


@dataclass(frozen=True)
class Candidates:
    features: Tensor  # (M, D)
    tags: Tags
    weights: Tensor | None = None  # (M,) factors on the logits of negatives


def mean_over_ranks(losses: Tensor, counted: Tensor) -> Tensor:
    """Scaled so that the mean over ranks is the mean over all counted anchors, however they fall among ranks."""
    return losses.sum() * world_size() / total(counted.sum()).clamp_min(1)


def combine(terms: Sequence[Term], factor: float, queries: Tensor, batch: Batch) -> Term:
    """`factor` times the sum of the terms, with the chance level on the same scale."""
    metrics: Metrics = {name: sum(found[name] for _, found in terms) / len(terms) for name in terms[0][1]}
    if batch.logged:
        metrics["chance"] = metrics["chance"] * factor * len(terms)
        metrics["spread"] = spread(gather(queries.detach()))
    return factor * torch.stack([loss for loss, _ in terms]).sum(), metrics


class Contrast:
    def __init__(self, config: Config, device: torch.device) -> None:
        negatives = config.negatives
        self.seed, self.device, self.temperature = config.seed, device, config.method.temperature
        self.selection = Selection(
            same_id=config.queue.mask_same_id,
            same_label=negatives.mask_same_label,
            max_similarity=negatives.max_similarity,
            positive_margin=negatives.positive_margin,
            count=negatives.count,
            mined=negatives.strategy == "mined",
            skip=negatives.skip,
        )

    def _priority(self, step: int, count: int) -> Tensor | None:
        if self.selection.count is None or self.selection.mined:
            return None
        return upload(permutation(count, self.seed, Stream.PRIORITY, step), self.device).float()

    def info_nce(
        self, batch: Batch, queries: Tensor, keys: Tensor, candidates: Candidates, mask_own: bool = False
    ) -> Term:
        """One positive each, against candidates without gradient. `mask_own` overrides queue.mask_same_id."""
        selection = replace(self.selection, same_id=True) if mask_own else self.selection
        anchors, positive = batch.tags[batch.mine], (queries.detach() * keys).sum(1)
        priority = self._priority(batch.step, len(candidates.features))
        tally = Tally(len(queries), len(candidates.features))

        def keep(similarity: Tensor, rows: slice) -> Tensor:
            filters = selection.filters(similarity, positive[rows], anchors[rows], candidates.tags)
            kept = selection.choose(
                similarity, _passing(filters, torch.ones_like(similarity, dtype=torch.bool)), priority
            )
            if batch.logged:
                tally.add(filters, kept, anchors[rows], candidates.tags)
            return kept

        plain = selection.by_id_alone
        masked = plain and selection.same_id
        losses, won = info_nce_terms(
            queries,
            keys,
            candidates.features,
            self.temperature,
            ids=anchors.ids if masked else None,
            negative_ids=candidates.tags.ids if masked else None,
            weights=candidates.weights,
            keep=None if plain else keep,
        )
        if not batch.logged:
            return losses.mean(), {}
        if plain:
            tally.count_by_tags(anchors, candidates.tags, masked)
        return losses.mean(), tally.metrics(won, labelled=batch.labels[0] >= 0)

    def dense(
        self,
        batch: Batch,
        similarity: Tensor,
        positive: Tensor,
        anchors: Tags,
        candidates: Tags,
        offered: Tensor | None = None,
        logits: Tensor | None = None,
    ) -> Term:
        """Any number of positives in `similarity` (N, M). Only `offered` candidates can be negatives."""
        negative = ~positive if offered is None else offered & ~positive
        plain = similarity.detach()
        reference = (plain * positive).sum(1) / positive.sum(1).clamp_min(1)
        filters = self.selection.filters(plain, reference, anchors, candidates)
        kept = self.selection.choose(plain, _passing(filters, negative), self._priority(batch.step, plain.shape[1]))
        losses, counted = anchor_losses(similarity / self.temperature if logits is None else logits, positive, kept)
        loss = mean_over_ranks(losses, counted)
        if not batch.logged:
            return loss, {}
        tally = Tally(len(plain), total(negative.sum()) / (world_size() * len(plain)))
        tally.add({name: mask & negative for name, mask in filters.items()}, kept, anchors, candidates)
        won = reference > torch.nn.functional.pad(plain.masked_fill(~kept, -math.inf), (0, 1), value=-math.inf).amax(1)
        metrics = tally.metrics(won & counted, labelled=batch.labels[0] >= 0, positives=positive.sum(1).clamp_min(1))
        return loss, metrics | {"dropped_anchors": (~counted).sum() * world_size()}


def _passing(filters: dict[str, Tensor], offered: Tensor) -> Tensor:
    for removed in filters.values():
        offered = offered & ~removed
    return offered
