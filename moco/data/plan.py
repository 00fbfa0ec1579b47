"""What the host decides for each step, a block of steps at a time: samples, shuffles and the draws of each view."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.data.draws import Stream, hashed, permutation
from moco.data.inputs import uploaded
from moco.data.order import Order
from moco.data.source import Source
from moco.data.spec import ImageSpec
from moco.distributed.collectives import exchange, my_share

_BLOCK = 16  # steps: NumPy's cost is by the call
_PREFETCHED = 2
Feed = dict[str, Any]  # what one view is made from: "draws", and perhaps "fetched" rows and a "pick" among them


@dataclass
class Plan:
    """One step, as the host knows it. Arrays cover the global batch."""

    step: int  # from 0
    ids: np.ndarray
    labels: np.ndarray
    content: np.ndarray  # equal where samples are: (N,), or (N, 2) where they are pairs; else the ids
    third: np.ndarray | None  # the same for each sample's hard negative, where it is known
    seeds: dict[int, np.ndarray]  # for each view
    shuffles: dict[int, np.ndarray]  # for each key view, the order in which the key encoder meets the batch
    side: int | None = None  # of the views in the batch's order, while they are smaller than the images
    feeds: dict[int, Feed] = field(default_factory=dict)  # for this rank's share of each view
    key_feeds: dict[int, Feed] = field(default_factory=dict)  # and of each key view, shuffled
    logged: bool = True  # whether anyone will read this step's metrics
    eager: bool = False  # whether this step reads values back, and so cannot be replayed


class Planner:
    def __init__(self, source: Source, order: Order, device: torch.device, grow_from: float = 1.0) -> None:
        self.source, self.order, self.device, self.grow_from = source, order, device, grow_from
        self.seed, self.size = order.seed, order.batch_size
        self._content = source.content
        if self._content is not None:
            self._content = self._content.reshape(source.size, -1).copy()
            if len(source.inputs) > 1:  # no image equals a text, whatever their numbers
                self._content[:, 1:] += self._content[:, 0].max() + 1

    @property
    def content(self) -> np.ndarray | None:
        """`Plan.content` for every sample, where any is repeated."""
        if self._content is None:
            return None
        return self._content[:, 0] if self._content.shape[1] == 1 else self._content[:, :2]

    def seeds(self, step: int, view: int) -> np.ndarray:
        return hashed(self.seed, Stream.VIEW, step, view, np.arange(self.size))

    def shuffle(self, step: int, view: int) -> np.ndarray:
        return permutation(self.size, self.seed, Stream.SHUFFLE, step, view)

    @property
    def sides(self) -> list[int | None]:
        """Of the queries, in equal parts of the run. None: the images' own."""
        spec = self.source.inputs[0]
        if self.grow_from == 1 or not isinstance(spec, ImageSpec):
            return [None]
        return [*(round(spec.size * (self.grow_from + (1 - self.grow_from) * third / 2)) for third in (0, 1)), None]

    def side(self, step: int) -> int | None:
        sides = self.sides
        return sides[len(sides) * step // self.order.steps] if 0 <= step < self.order.steps else None

    def _plan(self, step: int, views: Sequence[int], key_views: Sequence[int]) -> Plan:
        ids, labels, content = self.order.ids(step), self.source.labels, self._content
        return Plan(
            step,
            ids,
            np.full_like(ids, -1) if labels is None else labels[ids].astype(np.int64),
            ids if self.content is None else self.content[ids],
            content[ids][:, [2, 2]] if content is not None and content.shape[1] > 2 else None,
            {view: self.seeds(step, view) for view in sorted({*views, *key_views})},
            {view: self.shuffle(step, view) for view in key_views},
            self.side(step),
        )

    def _draw(self, plans: list[Plan], view: int, places: list[Any]) -> list[Feed]:
        ids = np.concatenate([plan.ids[own] for plan, own in zip(plans, places)])
        seeds = np.concatenate([plan.seeds[view][own] for plan, own in zip(plans, places)])
        draws = {name: np.split(array, len(plans)) for name, array in self.source.draw(ids, seeds, view).items()}
        return [{"draws": {name: parts[index] for name, parts in draws.items()}} for index in range(len(plans))]

    def _blocks(self, steps: range, views: Sequence[int], key_views: Sequence[int]) -> Iterator[Plan]:
        mine = my_share(self.size)
        for start in range(0, len(steps), _BLOCK):
            plans = [self._plan(step, views, key_views) for step in steps[start : start + _BLOCK]]
            for view in views:
                for plan, feed in zip(plans, self._draw(plans, view, [mine] * len(plans))):
                    plan.feeds[view] = feed
            for view in key_views:
                for plan, feed in zip(plans, self._draw(plans, view, [plan.shuffles[view][mine] for plan in plans])):
                    plan.key_feeds[view] = feed
            yield from plans

    def _request(self, plan: Plan) -> Callable[[], Plan]:
        mine = my_share(self.size)
        fetching = self.source.request(plan.ids[mine], {view: row[mine] for view, row in plan.seeds.items()})

        def deliver() -> Plan:
            for view, fetched in zip(plan.seeds, fetching()):
                if view in plan.feeds:
                    plan.feeds[view]["fetched"] = fetched
                if view in plan.key_feeds:
                    plan.key_feeds[view] |= zip(("fetched", "pick"), exchange(fetched, plan.shuffles[view]))
            return plan

        return deliver

    def plans(self, steps: range, views: Sequence[int], key_views: Sequence[int] = ()) -> Iterator[Plan]:
        if self.source.resident:  # any rank can make any view, so nothing is exchanged
            yield from self._blocks(steps, views, key_views)
            return
        ahead: deque[Callable[[], Plan]] = deque()
        for plan in self._blocks(steps, views, key_views):
            ahead.append(self._request(plan))
            if len(ahead) > _PREFETCHED:
                yield ahead.popleft()()
        while ahead:
            yield ahead.popleft()()

    def first_views(self, steps: range) -> Iterator[tuple[Plan, Tensor]]:
        """This rank's share of view 0, made outside any training step."""
        for plan in self.plans(steps, views=(0,)):
            feed = plan.feeds[0]
            yield plan, self.source.make(feed.get("fetched"), uploaded(feed["draws"], self.device), 0)

    def remake(self, origins: np.ndarray, size: int, shuffled: bool) -> tuple[Tensor, np.ndarray]:
        """The inputs and seeds that made these groups of `size`, given as rows (view, step, group) sorted by view."""
        inputs, seeds = [], []
        for view in np.unique(origins[:, 0]).tolist():
            ids, own = [], []
            for _, step, group in origins[origins[:, 0] == view].tolist():
                positions = (self.shuffle(step, view) if shuffled else np.arange(self.size))[group * size :][:size]
                ids.append(self.order.ids(step)[positions])
                own.append(self.seeds(step, view)[positions])
            seeds.append(np.concatenate(own))
            inputs += self.source.views(np.concatenate(ids), {view: seeds[-1]})
        return torch.cat(inputs) if len(inputs) > 1 else inputs[0], np.concatenate(seeds)
