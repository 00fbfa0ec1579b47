"""Muon: a layer's update is its momentum with every singular value brought near 1."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moco.system.device import copy_by_kernel, on_gpu_path
from moco.system.private import foreach

_MOMENTUM = 0.9
_ITERATIONS, _POLYNOMIAL = 5, (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024


@dataclass(frozen=True)
class Muon:
    matrices: dict[Tensor, float]  # each with the factor on its update
    decay: float
    dtype: torch.dtype  # of the iterations


def matrices(model: nn.Module, backbones: Iterable[nn.Module] = ()) -> dict[Tensor, float]:
    """The weights of linear layers and ungrouped convolutions, with a factor that keeps a tall one's update as large.

    A backbone's first layer is left out, and so is any other that reads only a few channels.
    """
    first_layers = [_first_layer(backbone) for backbone in backbones]
    found = {}
    layer: Any
    for layer in model.modules():
        if not _has_matrix(layer) or layer in first_layers or not layer.weight.requires_grad:
            continue
        weight = layer.weight.T if _is_transposed(layer) else layer.weight
        if weight.shape[1] > 4:
            found[layer.weight] = max(1, len(weight) ** 2 / weight.numel()) ** 0.5
    return found


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layers are of this class, and keep their weight as (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _has_matrix(layer: Any) -> bool:
    plain = isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d) and getattr(layer, "groups", 1) == 1
    return plain or _is_transposed(layer)


def _first_layer(backbone: nn.Module) -> nn.Module | None:
    """In a text model this is the embedding, so its first linear layer is a hidden one."""
    kinds = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Embedding | nn.EmbeddingBag
    return next((layer for layer in backbone.modules() if isinstance(layer, kinds)), None)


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
def turn_into_updates(muon: Muon, weights: list[Tensor], momenta: list[Tensor], scaled: bool) -> None:
    """Their gradients, in place, for a plain SGD step to apply. With `scaled`, gradients may have overflowed."""
    gradients: list[Any] = [weight.grad for weight in weights]
    if scaled:  # the step is then skipped, and the momentum must stay as it is
        finite = torch.stack(foreach("norm", gradients)).isfinite().all()
        for gradient, momentum in zip(gradients, momenta):
            torch.where(finite, gradient, momentum, out=gradient)
    foreach("lerp_", momenta, gradients, 1 - _MOMENTUM)
    foreach("lerp_", gradients, momenta, _MOMENTUM)  # Nesterov's
    # Columns of zeros change nothing, so a few products serve all layers. A CPU pays for those columns, though.
    groups = defaultdict(list)
    for matrix in map(_wide, gradients):
        groups[len(matrix), on_gpu_path(matrix.device) or matrix.shape[1].bit_length()].append(matrix)
    for (height, _), group in groups.items():
        widths = [matrix.shape[1] for matrix in group]
        stack = group[0].new_full((len(group), height, max(widths)), 0, dtype=muon.dtype)
        for padded, matrix in zip(stack, group):
            copy_by_kernel(padded[:, : matrix.shape[1]], matrix)
        for padded, matrix in zip(orthogonalised(stack), group):
            copy_by_kernel(matrix, padded[:, : matrix.shape[1]])
    foreach("mul_", gradients, [muon.matrices[weight] for weight in weights])
