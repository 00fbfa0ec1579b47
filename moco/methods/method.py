"""What the trainer asks of an objective."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from moco.data.plan import Plan
from moco.losses.candidates import Candidates, Tags
from moco.losses.stats import Metrics
from moco.methods.batch import Batch, BatchInputs, Contrast
from moco.methods.store import FirstViews, Store, merge_metrics
from moco.models.encoder import Encoder

Loss = Callable[[Tensor, Any, Candidates], Tensor]  # of queries, their keys (or None) and candidates


@dataclass
class Outcome:
    """What `forward` returns: this process's loss, metrics to log, and whatever `after_step` needs."""

    loss: Tensor  # this rank's; the mean over ranks is the batch's
    metrics: Metrics = field(default_factory=dict)  # read only where `batch.logged`; averaged over ranks
    stored: Any = None  # whatever `after_step` needs, such as the keys to enqueue


class Method(nn.Module):
    """`forward` and `after_step` are the step, on the device. `plan` and `note` run on the host, before and after.

    Any store among its submodules is planned, measured and saved with it.
    """

    views: Sequence[int] = (0, 1)  # that `encode` may take
    key_views: Sequence[int] = ()  # that a key encoder may take; they are made in shuffled order
    candidates_per_sample = 1  # in what `in_batch` is given

    def __init__(self, encoder: Encoder, contrast: Contrast) -> None:
        super().__init__()
        self.encoder, self.contrast = encoder, contrast

    def forward(self, batch: Batch) -> Outcome:
        raise NotImplementedError

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        """Runs after the optimiser step."""

    def encode(self, batch: Batch, view: int) -> Tensor:
        """This rank's projections (B, D) of one view, with gradient."""
        queries = self.encoder(batch.views[view], batch.seeds(view), view)
        if batch.queries is None:
            batch.queries = queries
        return queries

    def in_batch(self, batch: Batch, features: Tensor, tags: Tags | None = None, **fields: Any) -> Candidates:
        """Candidates from `features`, which begin with one row for each sample of the global batch."""
        own = torch.arange(batch.mine.start, batch.mine.stop, device=features.device)
        fields = {"own": own, "priority": batch.planned.get("priority")} | fields
        return self.contrast.candidates(batch, features, tags or batch.tags, **fields)

    # The rest runs on the host.

    @cached_property
    def _all_stores(self) -> list[Store]:
        return [module for module in self.modules() if isinstance(module, Store)]

    def begin_stage(self, step: int, first_views: FirstViews) -> None:
        """Before the run, or one task of a continual run, starts at `step`."""
        for store in self._all_stores:
            store.begin_stage(step, first_views)

    def plan(self, plan: Plan) -> dict[str, Any]:
        """NumPy arrays for `batch.planned`: how a captured step gets a number that differs between steps."""
        return {"priority": self.contrast.priority(plan.step, self.candidates_per_sample * len(plan.ids))}

    def batch_inputs(self, plan: Plan) -> BatchInputs:
        return BatchInputs.of(plan, self.plan(plan), {store: store.plan(plan) for store in self._all_stores})

    def note(self, plan: Plan) -> Metrics:
        """Bring the host's records up to date after the step, and give its metrics if it is logged."""
        return merge_metrics([store.note(plan) for store in self._all_stores])

    def measures(self, step: int) -> bool:
        """Whether this step yields metrics that must be logged whatever `train.log_every` is."""
        return any(store.measures(step) for store in self._all_stores)

    def why_eager(self) -> str | None:
        """Why the step cannot be captured as a CUDA graph. None: it can."""
        if self.encoder.has_dropout:
            return "dropout is seeded on the host for each group"
        return next(filter(None, (store.why_eager() for store in self._all_stores)), None)
