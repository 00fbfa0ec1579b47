"""What the trainer asks of an objective, and the steps that objectives share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from moco.data.plan import Plan
from moco.distributed.collectives import gather
from moco.losses.candidates import Candidates
from moco.losses.logits import spread
from moco.losses.selection import Tags
from moco.losses.tally import Metrics
from moco.methods.batch import Batch
from moco.methods.contrast import Contrast
from moco.models.encoder import Encoder

Cover = Iterable[tuple[Plan, Tensor]]  # view 0 of every sample of a stage, made only if read
Loss = Callable[[Tensor, Any, Candidates], Tensor]  # of queries, their keys (or None) and candidates


@dataclass
class Outcome:
    loss: Tensor  # this rank's; the mean over ranks is the batch's
    metrics: Metrics = field(default_factory=dict)  # needed only where `batch.logged`; averaged over ranks
    stored: Any = None  # whatever `after_step` needs


class Method(nn.Module):
    """`forward` and `after_step` are the step, on the device. `plan` and `note` run on the host, before and after."""

    views: Sequence[int] = (0, 1)  # made in the batch's order
    key_views: Sequence[int] = ()  # made in a shuffled order, for a key encoder
    columns = 1  # in-batch candidates for each sample

    def __init__(self, encoder: Encoder, contrast: Contrast) -> None:
        super().__init__()
        self.encoder, self.contrast = encoder, contrast

    def begin(self, step: int, cover: Cover) -> None:
        """Before a stage of training starts at `step`."""

    def plan(self, plan: Plan) -> dict[str, Any]:
        """Arrays for `batch.planned`. A change of their shapes, or of any other value here, needs another graph."""
        return self.contrast.plan(plan.step, self.columns * len(plan.ids))

    def forward(self, batch: Batch) -> Outcome:
        raise NotImplementedError

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        """Runs after the optimiser step."""

    def note(self, plan: Plan) -> Metrics:
        """Bring the host's records up to date, and give its metrics for a logged step."""
        return {}

    def measures(self, step: int) -> bool:
        """Whether this step yields metrics that must be logged whatever `train.log_every` is."""
        return False

    def obstacle(self) -> str | None:
        """Why the step cannot be captured, if so."""
        return "dropout is seeded on the host for each group" if self.encoder.has_dropout else None

    def encode(self, batch: Batch, view: int) -> Tensor:
        """This rank's projections of one view, with gradient."""
        return self.encoder(batch.views[view], batch.seeds(view), view)

    def in_batch(self, batch: Batch, features: Tensor, tags: Tags | None = None, **more: Any) -> Candidates:
        """`features` begin with one for each sample of the global batch."""
        own = torch.arange(batch.mine.start, batch.mine.stop, device=features.device)
        return self.contrast.candidates(batch, features, tags or batch.tags, own=own, **more)

    def outcome(
        self, batch: Batch, loss: Tensor, queries: Tensor, metrics: Metrics | None = None, stored: Any = None
    ) -> Outcome:
        """The loss scaled, with what it has logged."""
        scale, logged = self.contrast.scale, {}
        if batch.log is not None:
            logged = batch.log.metrics(scale) | {"spread": spread(gather(queries.detach()))} | (metrics or {})
        return Outcome(loss if scale == 1 else scale * loss, logged, stored)
