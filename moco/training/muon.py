"""Muon: a layer's update is its momentum with every singular value brought near 1."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moco.system.private import foreach

_MOMENTUM = 0.9
_ITERATIONS, _POLYNOMIAL = 5, (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024


@dataclass(frozen=True)
class Muon:
    matrices: list[Tensor]
    factor: float  # its rate over SGD's
    decay: float
    dtype: torch.dtype  # of the iterations


def matrices(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The weights of linear layers and ungrouped convolutions, but not of those that read an input's few channels."""
    layers = [layer for layer in modules if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)]
    weights = (layer.weight for layer in layers if getattr(layer, "groups", 1) == 1)
    return list(dict.fromkeys(weight for weight in weights if weight.requires_grad and weight.shape[1] > 4))


def orthogonalised(stack: Tensor) -> Tensor:
    """Newton-Schulz iterations on matrices (N, rows, columns) that are no taller than wide."""
    first, second, third = _POLYNOMIAL
    stack = stack / stack.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(_ITERATIONS):  # not by baddbmm, whose large copies would be nodes of their own in a CUDA graph
        gram = stack @ stack.mT
        stack = (gram @ gram).mul_(third).add_(gram, alpha=second).bmm(stack).add_(stack, alpha=first)
    return stack


def _wide(tensor: Tensor) -> Tensor:
    """A view as a wide matrix. The order of a kernel's entries makes no difference, so it is taken as it lies."""
    matrix = (tensor if tensor.is_contiguous() else tensor.movedim(1, -1)).view(len(tensor), -1)
    return matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T


@torch.no_grad()
def turn_into_updates(gradients: list[Tensor], momenta: list[Tensor], dtype: torch.dtype, scaled: bool) -> None:
    """In place, for a plain SGD step to apply. With `scaled`, gradients may have overflowed."""
    if scaled:  # the step is then skipped, and the momentum must stay as it is
        finite = torch.stack(foreach("norm", gradients)).isfinite().all()
        foreach("copy_", gradients, [torch.where(finite, new, old) for new, old in zip(gradients, momenta)])
    foreach("lerp_", momenta, gradients, 1 - _MOMENTUM)
    foreach("lerp_", gradients, momenta, _MOMENTUM)  # Nesterov's
    by_height = defaultdict(list)
    for gradient in gradients:
        by_height[len(_wide(gradient))].append(_wide(gradient))
    for height, group in by_height.items():  # columns of zeros change nothing, so a few products serve all layers
        stack = group[0].new_full((len(group), height, max(matrix.shape[1] for matrix in group)), 0, dtype=dtype)
        foreach("copy_", [padded[:, : matrix.shape[1]] for padded, matrix in zip(stack, group)], group)
        foreach("copy_", group, [padded[:, : m.shape[1]] for padded, m in zip(orthogonalised(stack), group)])
    foreach("mul_", gradients, [max(1, len(gradient) ** 2 / gradient.numel()) ** 0.5 for gradient in gradients])
