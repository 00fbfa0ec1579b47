"""BatchNorm over fixed groups of samples, so that a feature depends on its group and on nothing else."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from moco.distributed.collectives import gather
from moco.models.grouped_norm import grouped_norm, track
from moco.system.device import on_gpu_path


@dataclass
class Grouping:
    """How the layers of one encoder are to read their present input."""

    groups: int = 1  # equal, consecutive groups in the input; 0: it is one rank's part of a single group
    first: int = 0  # which of the batch's groups comes first, when they are passed one at a time
    total: int = 1  # how many of the batch's groups, from the first, move the running statistics

    @property
    def tracked(self) -> int:
        """How many of those are in the input."""
        return max(0, min(max(1, self.groups), self.total - self.first))


class GroupedBatchNorm(_BatchNorm):
    """Stands in for a BatchNorm layer, under the same state-dict keys.

    Running statistics become the mean of what each group alone would have made them.
    """

    def __init__(self, plain: _BatchNorm, grouping: Grouping) -> None:
        momentum = 0.1 if plain.momentum is None else plain.momentum  # a cumulative mean would never forget the start
        super().__init__(plain.num_features, plain.eps, momentum, plain.affine, plain.track_running_stats)
        self.load_state_dict({key: plain.state_dict()[key] for key in self.state_dict()})
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(plain.get_parameter(name).requires_grad)
        self.grouping, self.frozen = grouping, getattr(plain, "frozen", False)
        for name, layer in plain.named_children():  # timm folds dropout and the activation into its BatchNorm
            self.add_module(name, layer)
        self.activates = any(True for _ in self.children())

    def forward(self, input: Tensor, shortcut: Tensor | None = None, relu: bool = False) -> Tensor:
        """With `relu`, that follows, once any `shortcut` is added."""
        groups, tracked = self.grouping.groups, self.grouping.tracked
        running = (self.running_mean, self.running_var) if tracked else (None, None)
        if self.frozen or not self.training:
            output = F.batch_norm(
                input,
                self.running_mean,
                self.running_var,
                self.weight,
                self.bias,
                not self.track_running_stats,
                eps=self.eps,
            )
        elif groups == 0:
            output = self._across_ranks(input)
        elif groups == 1 and not on_gpu_path(input.device):
            output = F.batch_norm(input, *running, self.weight, self.bias, True, self._rate(), self.eps)
        else:
            rest = groups, tracked, self._rate(), self.eps, relu
            output, relu = grouped_norm(input, self.weight, self.bias, shortcut, *running, *rest), False
        if relu:
            output = (output if shortcut is None else output + shortcut).relu_()
        for layer in self.children():
            output = layer(output)
        return output

    def _rate(self) -> float:
        """The update rate for the input's tracked groups that leaves every group of the batch with an equal weight."""
        momentum, grouping = self.momentum or 0.0, self.grouping
        if not grouping.tracked:
            return 0
        each = momentum / max(1, grouping.total)
        return each * grouping.tracked / (1 - momentum + each * (grouping.first + grouping.tracked))

    def _across_ranks(self, input: Tensor) -> Tensor:
        """One group, of which each rank has an equal part."""
        channels_last = input.movedim(1, -1)
        values = channels_last.reshape(-1, self.num_features).to(torch.promote_types(input.dtype, torch.float32))
        own = values.mean(0)
        means, variances = gather(torch.stack([own, (values - own).square().mean(0)])[None]).unbind(1)
        mean = means.mean(0, keepdim=True)  # (1, C)
        variance, count = (variances + (means - mean).square()).mean(0, keepdim=True), len(values) * len(means)
        if self.grouping.tracked and self.running_mean is not None and self.running_var is not None:
            track(self.running_mean, self.running_var, mean, variance, count, self._rate())
        scale = (variance + self.eps).rsqrt()
        output = (values - mean) * (scale * self.weight) + self.bias if self.affine else (values - mean) * scale
        return output.to(input.dtype).view(channels_last.shape).movedim(-1, 1)


def freeze_statistics(module: nn.Module) -> None:
    """Once grouped, these layers normalise by their running statistics and keep them. Their weights still learn."""
    for layer in module.modules():
        if isinstance(layer, _BatchNorm) and layer.track_running_stats:
            layer.frozen = True  # type: ignore[assignment]


def group_batchnorm(module: nn.Module, grouping: Grouping) -> None:
    for name, child in module.named_children():
        if isinstance(child, _BatchNorm):
            setattr(module, name, GroupedBatchNorm(child, grouping))
        else:
            group_batchnorm(child, grouping)


def running_statistics(module: nn.Module) -> list[Tensor]:
    """Those that training moves."""
    layers = [layer for layer in module.modules() if isinstance(layer, GroupedBatchNorm) and not layer.frozen]
    return [buffer for layer in layers for buffer in (layer.running_mean, layer.running_var) if buffer is not None]


@contextmanager
def keeping_buffers(module: nn.Module, names: Iterable[str] | None = None) -> Iterator[None]:
    """Passes within it leave the module's buffers, or the named ones, as they were: BatchNorm's statistics, for one.

    The layers work on copies, since writing old values back would spoil a backward pass that is still to come.
    """
    kept = []
    for path in dict(module.named_buffers()) if names is None else names:
        owner, _, name = path.rpartition(".")
        kept.append((module.get_submodule(owner), name, module.get_buffer(path)))
    for layer, name, buffer in kept:
        setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in kept:
            setattr(layer, name, buffer)
