"""What a method sees of a step: its batch on the device, and the rules by which features become candidates."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from moco.data.draws import Stream, permutation
from moco.data.plan import Feed, Plan
from moco.data.source import Draws
from moco.distributed.collectives import gather, my_share
from moco.losses.candidates import Candidates, Selection, Tags
from moco.losses.stats import LossStats, Metrics

Array = Any  # a NumPy array as the host plans it, and a tensor once it is uploaded
MakeView = Callable[[Any, Draws, int], Tensor]  # a source's `make`


@dataclass
class BatchInputs:
    """All that is uploaded for a batch. Other shapes, or other values of the rest, need another CUDA graph."""

    step: Array
    ids: Array
    content: Array
    labels: Array
    feeds: dict[int, Feed]
    key_feeds: dict[int, Feed]
    unshuffle: dict[int, Array]
    side: int | None
    logged: bool
    labelled: bool
    planned: dict[str, Any]
    store_plans: dict[nn.Module, Any]

    @staticmethod
    def of(plan: Plan, planned: dict[str, Any], store_plans: dict[nn.Module, Any]) -> "BatchInputs":
        return BatchInputs(
            step=np.array(plan.step),
            ids=plan.ids,
            content=plan.content,
            labels=plan.labels,
            feeds=plan.feeds,
            key_feeds=plan.key_feeds,
            unshuffle={view: np.argsort(order) for view, order in plan.shuffles.items()},
            side=plan.side,
            logged=plan.logged,
            labelled=bool(plan.labels[0] >= 0),
            planned=planned,
            store_plans=store_plans,
        )


@dataclass
class Batch:
    """Of the N samples in the global batch, this rank has the B at the positions `mine`."""

    plan: Plan  # on the host: a captured step must not depend on it
    step: Tensor
    ids: Tensor  # (N,)
    tags: Tags  # (N,)
    mine: slice
    views: dict[int, Tensor]  # B rows each
    key_views: dict[int, Tensor]  # B rows each, of the shuffled batch
    unshuffle: dict[int, Tensor]  # (N,) for each key view: where the shuffle took each sample
    planned: dict[str, Any]  # what `Method.plan` returned, as tensors
    store_plans: dict[nn.Module, Any]  # each store's `StorePlan`, as tensors
    stats: LossStats | None  # None unless this step is logged

    # The step fills these in as it goes.
    queries: Tensor | None = None  # the first that `Method.encode` gave
    keys: dict[nn.Module, dict[int, Tensor]] = field(default_factory=dict)  # a key encoder's, of each view
    has_candidates: bool = False  # whether any were made, so that the `negatives.*` settings could act
    refreshed: Tensor | None = None  # stored views that the key pass has encoded again
    updated: list[nn.Module] = field(default_factory=list)  # the stores that have been refreshed and measured
    store_metrics: list[Metrics] = field(default_factory=list)
    held: dict[object, Any] = field(default_factory=dict)  # by a key encoder or a store, between its calls
    _gathered: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @staticmethod
    def assemble(plan: Plan, inputs: BatchInputs, make: MakeView) -> "Batch":
        """Make the views from uploaded inputs."""

        def augmented(feed: Feed, view: int) -> Tensor:
            fetched = feed["fetched"][feed["pick"]] if "pick" in feed else feed.get("fetched")
            return make(fetched, feed["draws"], view)

        def shrunk(images: Tensor) -> Tensor:
            return F.interpolate(images, inputs.side, mode="bilinear") if inputs.side else images

        return Batch(
            plan=plan,
            step=inputs.step,
            ids=inputs.ids,
            tags=Tags(inputs.content, inputs.labels),
            mine=my_share(len(inputs.ids)),
            views={view: shrunk(augmented(feed, view)) for view, feed in inputs.feeds.items()},
            key_views={view: augmented(feed, view) for view, feed in inputs.key_feeds.items()},
            unshuffle=inputs.unshuffle,
            planned=inputs.planned,
            store_plans=inputs.store_plans,
            stats=LossStats(inputs.labelled) if inputs.logged else None,
        )

    @property
    def logged(self) -> bool:
        return self.stats is not None

    def seeds(self, view: int, shuffled: bool = False) -> np.ndarray:
        """Of this rank's rows."""
        seeds = self.plan.seeds[view]
        return seeds[self.plan.shuffles[view][self.mine]] if shuffled else seeds[self.mine]

    def own_rows(self, gathered: Tensor) -> Tensor:
        """This rank's (B, D) of (N, D). `all_rows` then gives the whole back with no exchange between ranks."""
        own = gathered[self.mine]
        self._gathered.append((own, gathered))
        return own

    def all_rows(self, own: Tensor) -> Tensor:
        """All ranks' (N, D), from this rank's (B, D)."""
        for known, gathered in self._gathered:
            if known is own:
                return gathered
        return gather(own)


@dataclass(frozen=True)
class Contrast:
    """The settings that apply to every method and every source of negatives."""

    selection: Selection
    scale: float = 1.0  # of the loss
    seed: int = 0
    half: bool = False  # whether products may take half-precision operands
    extra_columns: int = 0  # that the loss adds to the candidates

    def priority(self, step: int, count: int, width: int | None = None) -> np.ndarray | None:
        """A random order of `count` candidates, padded to `width`. None unless negatives are chosen at random."""
        if self.selection.count is None or self.selection.mined:
            return None
        priority = np.zeros(width or count, dtype=np.float32)
        priority[:count] = permutation(count + self.extra_columns, self.seed, Stream.PRIORITY, step)[:count]
        return priority

    def candidates(
        self, batch: Batch, features: Tensor, tags: Tags, queries: Tags | None = None, **fields: Any
    ) -> Candidates:
        """For this rank's queries. `fields` are further ones of `Candidates`."""
        batch.has_candidates = True
        queries = batch.tags[batch.mine] if queries is None else queries
        return Candidates(
            features, tags, queries, self.selection, half=self.half, across_ranks=True, stats=batch.stats, **fields
        )
