"""Every use of torch's private operators, each with a public fallback for a release that has changed it."""

import platform
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


def _onednn_works() -> bool:
    left, right = torch.arange(12.0).view(2, 2, 3)
    try:
        return platform.machine() == "x86_64" and torch.equal(_onednn_product(left, right), left @ right.T)
    except (AttributeError, RuntimeError):
        return False


_ONEDNN = _onednn_works()


def dot_rows(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T without gradient. On AMD processors oneDNN does it twice as fast as torch's BLAS."""
    left, right = left.detach(), right.detach()
    plain = torch.compiler.is_compiling() or not (left.is_cpu and left.numel() and right.numel())
    return _onednn_product(left, right) if _ONEDNN and not plain and left.dtype == torch.float32 else left @ right.T


def foreach(method: str, tensors: Sequence[Tensor], *arguments: Any, **options: Any) -> list[Tensor]:
    """`tensor.method(…)` for each tensor, in one launch. An argument is a list, or one value for all."""
    fused = getattr(torch, f"_foreach_{method}", None)
    if tensors and fused:
        return fused(list(tensors), *arguments, **options)
    columns = [argument if isinstance(argument, list) else [argument] * len(tensors) for argument in arguments]
    return [getattr(tensor, method)(*row, **options) for tensor, *row in zip(tensors, *columns)]


def has_hooks(module: torch.nn.Module) -> bool:
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, kind, True) for kind in kinds)


def cpu_has_bf16() -> bool:
    probe = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return bool(probe and probe())


def backward_compiled_at_once() -> AbstractContextManager[Any]:
    """Makes `torch.compile` fail in the forward call, where it can be caught, if the backward pass does not compile."""
    try:
        from torch._functorch import config

        name = "force_non_lazy_backward_lowering"
        return config.patch({name: True}) if hasattr(config, name) else nullcontext()
    except ImportError:
        return nullcontext()
