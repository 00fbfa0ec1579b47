"""From settings to a method. Its constructor names the parts that it takes, and each is made here on demand."""

import inspect
import logging
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from moco.config.schema import Config, Refresh
from moco.data.plan import Planner
from moco.system.device import upload
from moco.errors import MocoError
from moco.losses.in_batch import nt_xent
from moco.losses.infonce import info_nce
from moco.losses.labelled import class_means, conpl, cpl, supcon
from moco.losses.selection import Selection
from moco.memory import policies
from moco.memory.bucket import FeatureBucket
from moco.methods.contrast import Contrast
from moco.methods.descriptions import Described
from moco.methods.keys import KeyEncoder
from moco.methods.method import Loss, Method
from moco.methods.negatives import Negatives
from moco.methods.refresher import Refresher
from moco.methods.replay import Replay
from moco.methods.store import Store
from moco.models.encoder import Encoder

log = logging.getLogger("moco")


def _policy(settings: Refresh) -> policies.Policy | None:
    return {
        "none": None,
        "oldest": policies.Oldest(settings.budget),
        "hardest": policies.Hardest(settings.budget),
        "full": policies.Full(),
        "moments": policies.Moments(),
        "transport": policies.Transport(settings.budget, settings.ridge),
    }[settings.policy]


class Parts:
    def __init__(self, config: Config, encoder: Encoder, planner: Planner) -> None:
        self._config, self._planner, method = config, planner, config.method
        self.encoder, self.device, self.steps = encoder, planner.device, planner.order.steps
        self.temperature, self.momentum, self.symmetric = method.temperature, method.momentum, method.symmetric
        self.view_count, self.given_only = planner.source.view_count, config.negatives.strategy == "given"
        self.labelled = method.name in ("supcon", "cpl", "conpl")
        self._bank = config.stores_features and config.queue.kind == "bank"

    def assemble(self, kind: type[Method]) -> Method:
        return kind(**{name: getattr(self, name) for name in list(inspect.signature(kind.__init__).parameters)[1:]})

    @cached_property
    def contrast(self) -> Contrast:
        config, negatives = self._config, self._config.negatives
        selection = Selection(
            same_id=config.queue.mask_same_id,
            same_label=negatives.mask_same_label,
            max_similarity=negatives.max_similarity,
            positive_margin=negatives.positive_margin,
            count=negatives.count,
            mined=negatives.strategy == "mined",
            skip=negatives.skip,
        )
        half = self.encoder.normalise and self.encoder.dtype != torch.float32
        own_key = self.labelled and not self._bank and not config.two_views
        return Contrast(selection, config.method.loss_scale, config.seed, half, spare=int(own_key))

    @cached_property
    def loss(self) -> Loss:
        method, labels, tau = self._config.method, self._planner.source.labels, self.temperature
        classes, normalise = 0 if labels is None else int(labels.max()) + 1, self.encoder.normalise
        losses: dict[str, Loss] = {
            "moco": lambda q, k, c: info_nce(q, k, c, tau),
            "simclr": lambda q, k, c: nt_xent(q[: len(q) // 2], q[len(q) // 2 :], tau, c),
            "supcon": lambda q, k, c: supcon(q, c.queries.labels, tau, c, keys=k),
            "cpl": lambda q, k, c: cpl(q, c.queries.labels, c, None, tau, method.margin, method.slope, keys=k),
            "conpl": lambda q, k, c: conpl(
                q, c.queries.labels, class_means(c, classes, normalise), method.closeness, overall=True
            ),
        }
        return losses[method.name]

    @cached_property
    def key_encoder(self) -> KeyEncoder:
        return KeyEncoder(self.encoder, self.momentum)

    @cached_property
    def swapped(self) -> Negatives | None:
        """A queue holds one tower's keys, so the other direction takes all of the batch's."""
        if len(self.encoder.towers) == 1 or not self._config.stores_features:
            return None
        return Negatives(replace(self.contrast, selection=replace(self.contrast.selection, count=None)))

    @cached_property
    def store(self) -> Negatives:
        config, planner, queue = self._config, self._planner, self._config.queue
        if not config.stores_features:
            return Negatives(self.contrast)
        filler, samples = self.encoder if self._bank else self.key_encoder.encoder, planner.source.size
        views = (0,) if self._bank else (0, 1) if self.symmetric and self.swapped is None else (1,)
        bucket = FeatureBucket(
            samples if self._bank else queue.size,
            filler.dim,
            address="id" if self._bank else "fifo",
            group_size=filler.group_size,
            normalised=filler.normalise,
            init=queue.init,
            waiting=queue.delay * planner.size * len(views),
            device=self.device,
            seed=config.seed,
        )
        if bucket.size > samples:
            log.warning(
                "queue.size (%d) exceeds the %d training samples, so every query meets its own sample there. %s",
                queue.size,
                samples,
                "Those keys are masked." if queue.mask_same_id else "Set queue.mask_same_id=true to mask those keys.",
            )
        remake = partial(planner.remake, size=filler.group_size, shuffled=not self._bank)
        replay = Replay(filler, remake, planner.size, self.device)
        return Store(
            self.contrast,
            bucket,
            Refresher(_policy(config.refresh), config.refresh.every, replay, self.temperature),
            views,
            sample=queue.sample,
            decay=config.method.age_decay,
            every=config.staleness.every,
            groups=config.staleness.groups,
            content=None if planner.content is None else upload(planner.content, self.device),
        )

    @cached_property
    def described(self) -> Described:
        texts, labels, order = self._planner.source.descriptions, self._planner.source.labels, self._planner.order
        if texts is None or texts.labels is None or labels is None:
            raise MocoError("method.name=descriptions needs a labels file with a description for every class.")
        if self._config.model.head_norm:
            raise MocoError(
                "method.name=descriptions cannot group its descriptions for BatchNorm. Unset model.head_norm."
            )
        seen = [np.flatnonzero(np.isin(texts.labels, labels[stage.pool])) for stage in order.stages]
        stages = [(texts.read(rows), upload(texts.labels[rows], self.device)) for rows in seen]
        return lambda step: stages[order.stage_index(step)]
