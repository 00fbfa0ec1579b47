"""Each first view must pick its second out of the batch: SimCSE and multiple-negatives ranking."""

import torch
from torch import Tensor

from moco.config.schema import Config
from moco.data.batches import Batch, Batches
from moco.distributed.collectives import gather
from moco.errors import MocoError
from moco.methods.contrast import Term, combine
from moco.methods.method import Method, Outcome
from moco.models.encoder import Encoder


def pick_own(method: Method, batch: Batch, queries: Tensor, keys: Tensor, scale: Tensor | None = None) -> Term:
    """`keys` are the global batch's second views, perhaps followed by its hard negatives."""
    similarity, count = queries @ keys.T, len(batch.ids)
    columns = torch.arange(len(keys), device=keys.device)
    positive = columns[batch.mine, None] == columns
    tags = batch.tags + batch.tags.unknown() if len(keys) > count else batch.tags
    offered = (columns >= count).expand_as(positive) if method.config.negatives.strategy == "given" else None
    logits = None if scale is None else similarity * scale
    return method.contrast.dense(batch, similarity, positive, batch.tags[batch.mine], tags, offered, logits)


class Pairs(Method):
    def __init__(self, config: Config, encoder: Encoder, batches: Batches) -> None:
        super().__init__(config, encoder, batches)
        self.view_count = batches.source.view_count
        if config.negatives.strategy == "given" and self.view_count < 3:
            raise MocoError("negatives.strategy=given needs data with negatives of its own (see columns.negative).")

    def forward(self, batch: Batch) -> Outcome:
        queries = self.encode(batch, 0)
        keys = torch.cat([gather(self.encode(batch, view)) for view in range(1, self.view_count)])
        return Outcome(*combine([pick_own(self, batch, queries, keys)], self.settings.loss_scale, queries, batch))
