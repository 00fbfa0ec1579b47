"""A feature bucket at work in training: filled, refreshed, measured and offered as negatives."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moco.config.schema import Config, Refresh
from moco.data.batches import Batch, Batches
from moco.data.draws import Stream, permutation
from moco.device import Stopwatch, upload
from moco.distributed.collectives import gather
from moco.losses.selection import Tags
from moco.memory import policies
from moco.memory.bucket import FeatureBucket
from moco.memory.staleness import Present, measure_age, measure_drift
from moco.methods.contrast import Candidates
from moco.methods.replay import Replay
from moco.methods.tally import Metrics, matches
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


class Store(nn.Module):
    """A module only so that its state is saved with the method's. It has no buffers for DDP to broadcast."""

    def __init__(self, config: Config, filler: Encoder, batches: Batches) -> None:
        super().__init__()
        queue, samples = config.queue, batches.source.size
        self.config, self.batches, self.is_bank = config, batches, queue.kind == "bank"
        self.bucket = FeatureBucket(
            samples if self.is_bank else queue.size,
            filler.dim,
            address="id" if self.is_bank else "fifo",
            group_size=config.group_size,
            normalised=filler.normalise,
            init=queue.init,
            waiting=queue.delay * batches.size * (1 + config.method.symmetric),
            device=batches.device,
            seed=config.seed,
        )
        self.replay = Replay(filler, batches, shuffled=not self.is_bank)
        self.policy = _policy(config.refresh)
        self.set_extra_state({"refresh_samples": 0, "refresh_seconds": 0.0, "staleness_seconds": 0.0})
        if self.bucket.size > samples:
            log.warning(
                "queue.size (%d) exceeds the %d training samples, so every query meets its own sample there. %s",
                queue.size,
                samples,
                "Those keys are masked." if queue.mask_same_id else "Set queue.mask_same_id=true to mask those keys.",
            )

    def add(self, features: Tensor, batch: Batch, view: int, order: np.ndarray | slice = slice(None)) -> None:
        """`features` are the global batch's, in `order`."""
        # On a GPU, divergence is noticed a few steps late. Until then it must not reach the store.
        finite = features.detach().nan_to_num(0.0, 0.0, 0.0)
        encoded = batch.step if batch.step >= 0 else self.batches.order.stage(batch.step).steps.start - 1
        self.bucket.add(finite, batch.ids[order], batch.step, labels=batch.labels[order], view=view, encoded=encoded)

    @torch.no_grad()
    def fill_bank(self, step: int) -> None:
        """A bank starts each stage anew, from one pass over the stage's samples."""
        stage = self.batches.order.stage(step)
        if step != stage.steps.start:
            return
        self.bucket.clear()
        if self.policy:
            self.policy.load_state_dict({})
        for batch in self.batches.stream(stage.cover, view_count=1):
            self.add(gather(self.replay.encoder(batch.views[0], batch.seeds[0][batch.mine], track=False)), batch, 0)

    def measures(self, step: int) -> bool:
        every = self.config.staleness.every
        return every > 0 and (step + 1) % every == 0

    def maintain(self, batch: Batch, queries: Tensor, keys: Tensor | None) -> Metrics:
        """Refresh, then measure what the loss is about to see. `keys` are the global batch's; a bank has none."""
        policy = self.policy if batch.step % self.config.refresh.every == 0 else None
        metrics: Metrics = {}
        if policy or self.measures(batch.step):
            everyone, temperature = gather(queries.detach()), self.config.method.temperature
            if policy:
                present = Present(batch.step, self.replay, everyone, everyone if keys is None else keys, temperature)
                with self.refreshing.running():
                    self.refresh_samples += policy.refresh(self.bucket, present)
            if self.measures(batch.step):
                positives = self.bucket.lookup(batch.ids) if keys is None else keys
                present = Present(batch.step, self.replay, everyone, positives, temperature)
                with self.measuring.running():
                    metrics |= measure_drift(self.bucket, present, self.config.staleness.groups)
        if batch.logged:
            with self.measuring.running():
                metrics |= measure_age(self.bucket, batch.step, histogram=self.measures(batch.step))
                own = matches(batch.tags.ids, self.bucket.ids).float().mean()
            metrics |= {"own_sample_share": own / max(1, len(self.bucket)), **self._costs()}
            metrics["queue_fill"] = len(self.bucket.entries[self.bucket.counted]) / self.bucket.size
        return metrics

    def candidates(self, step: int) -> Candidates:
        bucket, sample, decay = self.bucket, self.config.queue.sample, self.config.method.age_decay
        rows: slice | Tensor = slice(None)
        if sample and sample < len(bucket):
            rows = upload(
                np.sort(permutation(len(bucket), self.config.seed, Stream.SAMPLE, step)[:sample]), bucket.device
            )
        weights = None if decay == 1 else upload((decay ** bucket.ages(step).double()).float(), bucket.device)[rows]
        return Candidates(bucket.negatives[rows], Tags(bucket.ids, bucket.labels)[rows], weights)

    def _costs(self) -> dict[str, Any]:
        return {
            "refresh_samples": self.refresh_samples,
            "refresh_seconds": self.refreshing.seconds,
            "staleness_seconds": self.measuring.seconds,
        }

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "bucket": self.bucket.state_dict(),
            "policy": self.policy.state_dict() if self.policy else {},
            **self._costs(),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.refresh_samples: int = state["refresh_samples"]
        self.refreshing = Stopwatch(self.bucket.device, state["refresh_seconds"])
        self.measuring = Stopwatch(self.bucket.device, state["staleness_seconds"])
        if "bucket" in state:
            self.bucket.load_state_dict(state["bucket"])
            if self.policy:
                self.policy.load_state_dict(state["policy"])
