"""Both views of the batch against each other, with gradient through both: SimCLR, and in-batch SupCon and CPL."""

import torch

from moco.data.batches import Batch
from moco.distributed.collectives import gather
from moco.losses.logits import same
from moco.methods.contrast import combine
from moco.methods.method import Method, Outcome
from moco.methods.stored_losses import scores


class TwoViews(Method):
    def forward(self, batch: Batch) -> Outcome:
        first, second = self.encode(batch, 0), self.encode(batch, 1)  # each (B, D)
        similarity = torch.cat([first, second]) @ torch.cat([gather(first), gather(second)]).T  # (2B, 2N)
        anchors, candidates = batch.tags[batch.mine] + batch.tags[batch.mine], batch.tags + batch.tags
        columns = torch.arange(2 * len(batch.ids), device=first.device)
        others = columns.view(2, -1)[:, batch.mine].reshape(-1, 1) != columns
        alike = (
            same(anchors.ids, candidates.ids)
            if self.settings.name == "simclr"
            else same(anchors.labels, candidates.labels)
        )
        positive = alike & others
        term = self.contrast.dense(
            batch, similarity, positive, anchors, candidates, others, scores(self, similarity, positive)
        )
        return Outcome(*combine([term], self.settings.loss_scale, first, batch))
