"""A step's plan once it is on the device: all that a method sees of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from moco.data.plan import Feed, Plan
from moco.data.source import Draws
from moco.distributed.collectives import my_share
from moco.losses.selection import Tags
from moco.losses.tally import Log

Make = Callable[[Any, Draws, int], Tensor]  # a source's `make`


@dataclass
class Batch:
    plan: Plan  # only for steps that are not captured, and for dropout's seeds
    step: Tensor
    ids: Tensor  # of the global batch, as are the tags
    tags: Tags
    mine: slice  # this rank's positions in the global batch
    views: dict[int, Tensor]  # of those positions
    key_views: dict[int, Tensor]  # of those positions, after the shuffle
    unshuffle: dict[int, Tensor]  # for each key view, where each sample went
    planned: dict[str, Any]  # what `Method.plan` returned, as tensors
    log: Log | None  # only where anyone will read this step's metrics

    @property
    def logged(self) -> bool:
        return self.log is not None

    def seeds(self, view: int, shuffled: bool = False) -> np.ndarray:
        """Of this rank's rows."""
        seeds = self.plan.seeds[view]
        return seeds[self.plan.shuffles[view][self.mine]] if shuffled else seeds[self.mine]


def batch_inputs(plan: Plan, planned: dict[str, Any]) -> dict[str, Any]:
    """What goes to the device for `assemble`."""
    return {
        "step": np.array(plan.step),
        "ids": plan.ids,
        "content": plan.content,
        "labels": plan.labels,
        "feeds": plan.feeds,
        "key_feeds": plan.key_feeds,
        "unshuffle": {view: np.argsort(order) for view, order in plan.shuffles.items()},
        "side": plan.side,
        "planned": planned,
        "logged": plan.logged,
        "labelled": bool(plan.labels[0] >= 0),
    }


def assemble(plan: Plan, inputs: dict[str, Any], make: Make) -> Batch:
    def made(feed: Feed, view: int) -> Tensor:
        fetched = feed["fetched"][feed["pick"]] if "pick" in feed else feed.get("fetched")
        return make(fetched, feed["draws"], view)

    def shrunk(images: Tensor) -> Tensor:
        return F.interpolate(images, inputs["side"], mode="bilinear") if inputs["side"] else images

    return Batch(
        plan,
        inputs["step"],
        inputs["ids"],
        Tags(inputs["content"], inputs["labels"]),
        my_share(len(inputs["ids"])),
        {view: shrunk(made(feed, view)) for view, feed in inputs["feeds"].items()},
        {view: made(feed, view) for view, feed in inputs["key_feeds"].items()},
        inputs["unshuffle"],
        inputs["planned"],
        Log(inputs["labelled"]) if inputs["logged"] else None,
    )
