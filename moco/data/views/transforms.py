"""A foreign transform as views: torchvision's, or any function of a Pillow image."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from moco.errors import MocoError
from moco.system.seeding import repeated, seeded


def _normalisations(transform: Any) -> Iterator[tuple[tuple[float, ...], tuple[float, ...]]]:
    if type(transform).__name__ == "Normalize":
        mean, std = (
            tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist())
            for values in (transform.mean, transform.std)
        )
        yield mean, std
    inner = transform if isinstance(transform, list | tuple) else []
    children = transform.children() if isinstance(transform, torch.nn.Sequential) else []
    for part in (
        *inner,
        *children,
        *(getattr(transform, name) for name in ("transforms", "transform") if hasattr(transform, name)),
    ):
        yield from _normalisations(part)


class Transform:
    """`made` is a transform for each view, or one for two views, or one that gives a list of views.

    `moments` are those of its Normalize, if it has one, which evaluation must then use too.
    """

    def __init__(self, made: Any, name: str) -> None:
        self.each, self.name = list(made) if isinstance(made, list | tuple) else [made], name
        if not self.each or not all(map(callable, self.each)):
            raise MocoError(f"{name} must give a transform, or one for each view; it gave {made!r:.80}.")
        self.shapes: list[tuple[int, ...]] = []  # of each view, once `check` has seen an image
        found = set(_normalisations(self.each))
        if len(found) > 1:
            raise MocoError(f"{name} normalises in {len(found)} ways, and evaluation can follow only one.")
        self.moments = found.pop() if found else None

    def __call__(self, image: Image.Image, view: int) -> Tensor:
        """(C, H, W) floats: normalised where there are `moments`, and else from 0 to 1."""
        output = self.each[view % len(self.each)](image.copy())
        if isinstance(output, list | tuple):
            if view >= len(output):
                raise MocoError(f"{self.name} gave a list of {len(output)} for an image, with no view {view}.")
            output = output[view]
        if isinstance(output, Image.Image | np.ndarray):
            output = torch.from_numpy(np.atleast_3d(np.array(output))).permute(2, 0, 1)
        if not isinstance(output, Tensor) or output.ndim != 3:
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise MocoError(f"{self.name} must give an image or a tensor (channels, size, size); it gave {found}.")
        output = output.as_subclass(Tensor)
        return output / 255 if output.dtype == torch.uint8 else output.float()

    def check(self, image: Image.Image) -> None:
        """Finds the number of views and their shapes, and refuses views that do not repeat or are scaled wrongly."""
        with seeded(0):
            first = self.each[0](image.copy())
        listed = len(first) if isinstance(first, list | tuple) else 0
        self.shapes = []
        for view in range(max(2, len(self.each), listed)):
            output = repeated(self.name, partial(self, image, view))
            self.shapes.append(tuple(output.shape))
            if self.moments:
                mean, std = (torch.tensor(values)[:, None, None] for values in self.moments)
                largest = (output * std + mean).max()
                if largest > 2:
                    raise MocoError(
                        f"{self.name} normalises values of up to {largest:.0f}, and evaluation would normalise values "
                        "from 0 to 1. Scale them first, as ToTensor or ToDtype(scale=True) does."
                    )
            elif not (output.min() > -0.25 and output.max() < 1.25):  # added noise may overshoot
                raise MocoError(
                    f"{self.name} gave values from {output.min():.2f} to {output.max():.2f}, but has no Normalize for "
                    "evaluation to follow. Give values from 0 to 1, and set data.mean and data.std."
                )
