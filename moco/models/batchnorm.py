"""BatchNorm over fixed groups of samples, so that a feature depends on its group and on nothing else."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from moco.distributed.collectives import gather


@dataclass
class Grouping:
    """How the layers of one encoder are to read their present input."""

    groups: int = 1  # equal, consecutive groups in the input; 0: it is one rank's part of a single group
    first: int = 0  # which of the batch's groups comes first, when they are passed one at a time
    total: int = 1  # groups in the batch
    track: bool = True  # whether running statistics move


class GroupedBatchNorm(_BatchNorm):
    """Stands in for a BatchNorm layer, under the same state-dict keys.

    Running statistics become the mean of what each group alone would have made them.
    """

    def __init__(self, plain: _BatchNorm, grouping: Grouping) -> None:
        super().__init__(plain.num_features, plain.eps, plain.momentum or 0.1, plain.affine)
        self.load_state_dict({key: plain.state_dict()[key] for key in self.state_dict()})
        self.grouping = grouping
        for name, layer in plain.named_children():  # timm folds dropout and the activation into its BatchNorm
            self.add_module(name, layer)

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            output = F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        elif self.grouping.groups == 0 or torch.compiler.is_compiling():
            output = self._by_formula(input)
        else:
            parts = [self._one_group(part, index) for index, part in enumerate(input.chunk(self.grouping.groups))]
            output = torch.cat(parts) if len(parts) > 1 else parts[0]
        for layer in self.children():
            output = layer(output)
        return output

    def _rate(self, first: int, count: int) -> float:
        """The update rate for `count` groups that leaves every group of the batch with an equal weight."""
        momentum = self.momentum or 0.0
        each = momentum / self.grouping.total
        return each * count / (1 - momentum + each * (first + count))

    def _one_group(self, input: Tensor, index: int) -> Tensor:
        running = (self.running_mean, self.running_var) if self.grouping.track else (None, None)
        rate = self._rate(self.grouping.first + index, 1)
        return F.batch_norm(input, *running, self.weight, self.bias, True, rate, self.eps)

    def _by_formula(self, input: Tensor) -> Tensor:
        """The same result in plain operations, which a compiler can fuse and ranks can share."""
        groups = max(1, self.grouping.groups)
        channels_last = input.movedim(1, -1)
        values = channels_last.reshape(groups, -1, self.num_features).to(
            torch.promote_types(input.dtype, torch.float32)
        )
        mean = values.mean(1, keepdim=True)  # (G, 1, C)
        variance = (values - mean).square().mean(1, keepdim=True)
        count = values.shape[1]
        if self.grouping.groups == 0:
            means, variances = gather(torch.cat([mean, variance], 1)).unbind(1)
            mean = means.mean(0)[None, None]
            variance = (variances + (means - mean[0]).square()).mean(0)[None, None]
            count *= len(means)
        if self.grouping.track and self.running_mean is not None and self.running_var is not None:
            with torch.no_grad():
                rate = self._rate(self.grouping.first, groups)
                self.running_mean.lerp_(mean.mean((0, 1)), rate)
                self.running_var.lerp_(variance.mean((0, 1)) * (count / (count - 1)), rate)
        scale = (variance + self.eps).rsqrt()
        output = (values - mean) * (scale * self.weight) + self.bias if self.affine else (values - mean) * scale
        return output.to(input.dtype).view(channels_last.shape).movedim(-1, 1)


def group_batchnorm(module: nn.Module, grouping: Grouping) -> None:
    for name, child in module.named_children():
        if isinstance(child, _BatchNorm):
            setattr(module, name, GroupedBatchNorm(child, grouping))
        else:
            group_batchnorm(child, grouping)


def running_statistics(module: nn.Module) -> list[Tensor]:
    layers = [layer for layer in module.modules() if isinstance(layer, GroupedBatchNorm)]
    return [buffer for layer in layers for buffer in (layer.running_mean, layer.running_var) if buffer is not None]
