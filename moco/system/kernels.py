"""Whether to trust a Triton kernel on this GPU: each is first compared with its plain formula."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from moco.errors import first_line

log = logging.getLogger("moco")
Trial = Callable[..., tuple[Sequence[Tensor], Sequence[Tensor]]]  # a kernel's results, and the formula's
TOLERANCE = 0.02  # of each result's norm: far above half precision's rounding, far below any mistake


def has_triton(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8 and bool(find_spec("triton"))


@cache
def trusted(name: str, trial: Trial, device: torch.device, *variant: Hashable) -> bool:
    """Runs `trial(device, *variant)`, once for each variant."""
    if not has_triton(device):
        return False
    try:
        for found, expected in zip(*trial(device, *variant), strict=True):
            if not (found.double() - expected.double()).norm() <= TOLERANCE * expected.double().norm():
                raise ArithmeticError("it disagrees with the plain formula")
    except Exception as error:  # a compiler can fail in any way
        log.warning("The %s kernel is not used, so training is slower: %s", name, first_line(error))
        return False
    return True
