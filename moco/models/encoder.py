"""A backbone and its head, run so that any group of a batch can be encoded again with the same result."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from moco.errors import MocoError
from moco.losses.logits import precise, unit
from moco.models.batchnorm import GroupedBatchNorm, Grouping, group_batchnorm, keeping_buffers
from moco.models.fused import fused
from moco.models.grad_cache import grad_cache
from moco.system.private import foreach
from moco.system.seeding import torch_seeded


def mlp(widths: Sequence[int], norm: bool = False, end_in_norm: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths[:-1]):
        layers += [nn.Linear(before, after, bias=not norm), *([nn.BatchNorm1d(after)] if norm else []), nn.ReLU()]
    layers.append(nn.Linear(widths[-2], widths[-1], bias=not norm))
    return nn.Sequential(*layers, *([nn.BatchNorm1d(widths[-1], affine=False)] if end_in_norm else []))


class Tower(nn.Module):
    def __init__(self, backbone: nn.Module, head: nn.Module, predictor: nn.Module | None = None) -> None:
        super().__init__()
        self.backbone, self.head, self.predictor = backbone, head, predictor or nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        return fused(self.predictor, fused(self.head, fused(self.backbone, inputs)))


Seeds = Sequence[int] | np.ndarray
Run = Callable[[Tower, Tensor], Tensor]


def run_tower(tower: Tower, inputs: Tensor) -> Tensor:
    return tower(inputs)


def _is_random(layer: nn.Module) -> bool:
    """Dropout and stochastic depth, as torch, timm and transformers spell them, or as a trial has seen them."""
    rates = (getattr(layer, name, 0) for name in ("drop_prob", "drop_rate", "drop_path_rate", "draws_at_random"))
    return (isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0) or any(rates)


class Encoder(nn.Module):
    """One tower, or two where the views differ in kind: view 0 takes the first and later views the last."""

    def __init__(
        self,
        towers: Sequence[Tower],
        dim: int,
        group_size: int,
        normalise: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.towers = nn.ModuleList(towers)
        self.dim, self.group_size, self.normalise, self.dtype = dim, group_size, normalise, dtype
        self.grouping = Grouping()
        self.run: Run = run_tower  # for the first tower; it may be replaced by a compiled one
        self.encoded = 0  # rows so far, not counting stored views that are encoded again
        self.micro_batch: int | None = None  # the most rows that a backbone takes at once
        group_batchnorm(self, self.grouping)
        # State that a layer may change in each pass, other than grouped BatchNorm's: a spectral norm's, for one.
        self.other_buffers = [
            f"{prefix}.{name}"
            for prefix, layer in self.named_modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if buffer.is_floating_point() and not isinstance(layer, GroupedBatchNorm)
        ]
        self._unchecked_buffers = [name for name in self.other_buffers if name.split(".")[2] == "backbone"]
        self._has_dropout = [any(map(_is_random, tower.modules())) for tower in towers]

    @property
    def has_dropout(self) -> bool:
        return any(self._has_dropout)

    def tower(self, view: int) -> Tower:
        return list(self.towers)[-1 if view else 0]  # type: ignore[return-value]

    def _autocast(self, inputs: Tensor) -> torch.autocast:
        return torch.autocast(inputs.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @property
    def _has_batchnorm(self) -> bool:
        layers = (layer for view in (0, 1) for layer in self.tower(view).backbone.modules())
        return any(isinstance(layer, GroupedBatchNorm) for layer in layers)

    @property
    def needs_whole_groups(self) -> bool:
        """Whether the samples of a group must go through the backbone together."""
        return self._has_batchnorm or self.has_dropout

    def rows_for(self, count: int, share: int) -> int:
        """The shortest pass that encodes the first `count` of `share` rows. A compiled pass keeps its one shape."""
        if self.run is not run_tower:
            return share
        step = self.group_size if any(isinstance(layer, GroupedBatchNorm) for layer in self.modules()) else 1
        return max(1, math.ceil(count / step)) * step

    def set_micro_batch(self, rows: int | None, share: int) -> None:
        """Backbones take at most `rows` at once from now on. `share` is this rank's part of a batch."""
        if rows is None or not rows % self.group_size or not self.needs_whole_groups:
            self.micro_batch = rows
        elif rows < share:
            raise MocoError(
                f"train.micro_batch={rows} would cut the groups of {self.group_size} samples that share "
                f"{'BatchNorm statistics' if self._has_batchnorm else 'a dropout seed'}. "
                "Make it a multiple of model.bn_group, which you can lower."
            )

    def _pass(
        self, run: Run, module: Tower, inputs: Tensor, seeds: Seeds, view: int, total: int, first: int = 0
    ) -> Tensor:
        """`inputs` begin at the batch's group `first`. The batch's first `total` groups move the running statistics."""
        grouping, size = self.grouping, self.group_size
        grouping.groups, grouping.first, grouping.total = len(inputs) // size, first, total
        with self._autocast(inputs):
            if not self._has_dropout[-1 if view else 0]:
                return run(module, inputs) if self.tower(view) is self.towers[0] else module(inputs)
            grouping.groups, parts = min(1, grouping.groups), []
            for index, part in enumerate(inputs.split(size)):
                grouping.first = first + index
                with torch_seeded(int(seeds[index * size]), inputs.device):
                    parts.append(module(part))
            return torch.cat(parts)

    def _pass_in_micro_batches(
        self, run: Run, inputs: Tensor, seeds: Seeds, view: int, total: int, each: int
    ) -> Tensor:
        """The head is small, and takes the whole batch. Only `recompute` is compiled: its groups never vary."""
        tower = self.tower(view)
        backbone, head = Tower(tower.backbone, nn.Identity()), Tower(nn.Identity(), tower.head, tower.predictor)

        def encode(rows: slice) -> Tensor:
            first = rows.start // self.group_size
            return self._pass(run_tower, backbone, inputs[rows], seeds[rows], view, total, first)

        def recompute(rows: slice) -> Tensor:
            if total:
                self.encoded += len(inputs[rows])
            return self._pass(run, backbone, inputs[rows], seeds[rows], view, 0)

        before = {name: self.get_buffer(name).clone() for name in self._unchecked_buffers}
        features = grad_cache(encode, recompute, len(inputs), each, [inputs, *backbone.parameters()])
        self._require_unchanged(before, tower)
        return self._pass(run_tower, head, features, seeds, view, total)

    def _require_unchanged(self, before: dict[str, Tensor], tower: Tower) -> None:
        """Once for each tower. A layer with a state of its own would step it for every micro-batch, and twice."""
        for name, value in before.items():
            if not torch.equal(value, self.get_buffer(name)):
                raise MocoError(
                    f"train.micro_batch would change the result: the backbone updates `{name.split('.', 3)[3]}` in "
                    "each pass, as spectral norm, F.batch_norm and a tracking InstanceNorm do. Unset train.micro_batch."
                )
        prefix = f"towers.{list(self.towers).index(tower)}."
        self._unchecked_buffers = [name for name in before if not name.startswith(prefix)]

    def _run(self, run: Run, inputs: Tensor, seeds: Seeds, view: int, tracked: int) -> Tensor:
        """The first `tracked` rows move BatchNorm's running statistics."""
        total = math.ceil(tracked / self.group_size)
        if self.micro_batch and self.micro_batch < len(inputs):
            output = self._pass_in_micro_batches(run, inputs, seeds, view, total, self.micro_batch)
        else:
            output = self._pass(run, self.tower(view), inputs, seeds, view, total)
        return unit(output) if self.normalise else precise(output)

    def forward(self, inputs: Tensor, seeds: Seeds, view: int = 0, track: bool = True, appended: int = 0) -> Tensor:
        """Projections (N, D) in float32. `seeds` has one entry a sample; a group's dropout takes its first.

        Without `track`, BatchNorm's running statistics stay. The last `appended` rows never move them.
        """
        count = len(inputs) - appended
        self.encoded += count
        return self._run(self.run, inputs, seeds, view, tracked=count if track else 0)

    @torch.no_grad()
    def reencode(self, inputs: Tensor, seeds: Seeds, view: int) -> Tensor:
        """Encode stored samples again, without gradient or BatchNorm updates. Shapes vary, so it is not compiled."""
        with keeping_buffers(self, self.other_buffers):
            return self._run(run_tower, inputs, seeds, view, tracked=0)

    @torch.no_grad()
    def embed(self, inputs: Tensor, view: int = 0, layer: str = "backbone") -> Tensor:
        """Features for evaluation, not normalised. Call it in evaluation mode."""
        tower = self.tower(view)
        with self._autocast(inputs):
            features = torch.cat([tower.backbone(part) for part in inputs.split(self.micro_batch or len(inputs))])
            return precise(tower.head(features) if layer == "head" else features)

    def momentum_copy(self) -> "Encoder":
        """A key encoder: no gradient and no predictor."""
        copy = deepcopy(self).requires_grad_(False)
        for tower in copy.towers:
            tower.predictor = nn.Identity()
        return copy

    @torch.no_grad()
    def momentum_update(self, query_encoder: "Encoder", momentum: float | Tensor) -> None:
        """Move each parameter 1 − momentum of the way to the query encoder's. Running statistics stay its own."""
        own, theirs = (
            [p for tower in encoder.towers for part in (tower.backbone, tower.head) for p in part.parameters()]  # type: ignore[union-attr]
            for encoder in (self, query_encoder)
        )
        if isinstance(momentum, Tensor):  # a fused lerp takes its weight only as a number
            gaps = foreach("sub", theirs, own)
            foreach("mul_", gaps, (1 - momentum).float())
            foreach("add_", own, gaps)
        else:
            foreach("lerp_", own, theirs, 1 - momentum)
