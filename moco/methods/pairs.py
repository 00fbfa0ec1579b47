"""Each first view must pick its second out of the batch: SimCSE and multiple-negatives ranking."""

from moco.errors import MocoError
from moco.losses.given import against_given
from moco.losses.in_batch import in_batch
from moco.methods.batch import Batch
from moco.methods.contrast import Contrast
from moco.methods.method import Outcome
from moco.methods.sides import Sides, TwoSided
from moco.models.encoder import Encoder


class Pairs(TwoSided):
    """A third view is a hard negative. With `given_only`, those are the only negatives."""

    def __init__(
        self,
        encoder: Encoder,
        contrast: Contrast,
        temperature: float,
        view_count: int,
        given_only: bool,
        sides: Sides,
        symmetric: bool,
    ) -> None:
        super().__init__(encoder, contrast, sides, symmetric, view_count)
        if given_only and view_count < 3:
            raise MocoError("negatives.strategy=given needs data with negatives of its own (see columns.negative).")
        self.temperature, self.given_only = temperature, given_only

    def forward(self, batch: Batch) -> Outcome:
        own, candidates, metrics, stored = self.contenders(batch)
        if self.given_only:
            loss = against_given(own[0], candidates[1], len(batch.ids), self.temperature)
        else:
            loss = in_batch(own[0], candidates[1], self.temperature)
        if 0 in candidates:
            loss = loss + in_batch(own[1], candidates[0], self.temperature)
        return self.outcome(batch, loss, own[0], metrics, stored)
