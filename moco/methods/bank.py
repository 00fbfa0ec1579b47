"""A memory bank: one stored feature for each sample, written by the query encoder. There is no key encoder."""

from moco.config.schema import Config
from moco.data.batches import Batch, Batches
from moco.distributed.collectives import gather
from moco.methods.contrast import combine
from moco.methods.method import Method, Outcome
from moco.methods.store import Store
from moco.methods.stored_losses import STORED_LOSSES
from moco.models.encoder import Encoder


class Bank(Method):
    view_count = 1

    def __init__(self, config: Config, encoder: Encoder, batches: Batches) -> None:
        super().__init__(config, encoder, batches)
        self.store = Store(config, encoder, batches)

    def forward(self, batch: Batch) -> Outcome:
        self.store.fill_bank(batch.step)
        queries = self.encode(batch, 0)  # (B, D)
        staleness = self.store.maintain(batch, queries, keys=None)
        candidates = self.store.candidates(batch.step)
        if self.settings.name == "moco":  # the positive is the sample's own stored row
            own = self.store.bucket.lookup(batch.ids[batch.mine])
            term = self.contrast.info_nce(batch, queries, own, candidates, mask_own=True)
        else:
            term = STORED_LOSSES[self.settings.name](self, batch, queries, None, candidates)
        loss, metrics = combine([term], self.settings.loss_scale, queries, batch)
        return Outcome(loss, metrics | staleness, queries.detach())

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        self.store.add(gather(outcome.stored), batch, 0)

    def measures(self, step: int) -> bool:
        return self.store.measures(step)
