"""WAVE++'s loss: a sample against the encoded descriptions of every class seen so far."""

import numpy as np

from moco.config.schema import Config
from moco.data.batches import Batch, Batches
from moco.data.draws import Stream, hashed
from moco.device import upload
from moco.errors import MocoError
from moco.losses.labelled import any_positive_loss
from moco.losses.logits import same
from moco.methods.contrast import combine
from moco.methods.method import Method, Outcome
from moco.methods.tally import Metrics
from moco.models.encoder import Encoder


class Descriptions(Method):
    view_count = 1

    def __init__(self, config: Config, encoder: Encoder, batches: Batches) -> None:
        super().__init__(config, encoder, batches)
        texts, labels = batches.source.descriptions, batches.source.labels
        if texts is None or texts.labels is None or labels is None:
            raise MocoError("method.name=descriptions needs a labels file with a description for every class.")
        if config.model.head_norm:
            raise MocoError(
                "method.name=descriptions cannot group its descriptions for BatchNorm. Unset model.head_norm."
            )
        seen = [np.flatnonzero(np.isin(texts.labels, labels[stage.pool])) for stage in batches.order.stages]
        self.seen = [(texts.read(rows), upload(texts.labels[rows], batches.device)) for rows in seen]

    def forward(self, batch: Batch) -> Outcome:
        queries = self.encode(batch, 0)
        inputs, labels = self.seen[self.batches.order.stage_index(batch.step)]
        seeds = hashed(self.config.seed, Stream.DESCRIPTIONS, batch.step, np.arange(len(inputs)))
        logits = queries @ self.encoder(inputs, seeds).T / self.settings.temperature  # every rank encodes them all
        own = same(batch.tags.labels[batch.mine], labels)
        metrics: Metrics = {
            "chance": (len(labels) / own.sum(1)).log().mean(),
            "pair_accuracy": 100 * own.gather(1, logits.argmax(1, keepdim=True)).float().mean(),
            "negatives": (~own).sum(1).float().mean(),
        }
        return Outcome(*combine([(any_positive_loss(logits, own), metrics)], self.settings.loss_scale, queries, batch))
