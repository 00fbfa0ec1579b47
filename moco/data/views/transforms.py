"""A foreign transform as views: torchvision's, or any function of a Pillow image."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from moco.errors import MocoError
from moco.system.seeding import repeated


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
    """`made` is one transform, or one for each view. A transform may also give a list of views.

    `moments` are those of its Normalize, if it has one, which evaluation must then use too.
    """

    def __init__(self, made: Any, name: str) -> None:
        self.each, self.name = list(made) if isinstance(made, list | tuple) else [made], name
        if not 1 <= len(self.each) <= 2 or not all(map(callable, self.each)):
            raise MocoError(f"{name} must give a transform, or one for each of two views; it gave {made!r:.80}.")
        found = set(_normalisations(self.each))
        if len(found) > 1:
            raise MocoError(f"{name} normalises in {len(found)} ways, and evaluation can follow only one.")
        self.moments = found.pop() if found else None

    def __call__(self, image: Image.Image, view: int) -> Tensor:
        """(C, H, W) floats: normalised where there are `moments`, and else from 0 to 1."""
        output = self.each[view % len(self.each)](image)
        if isinstance(output, list | tuple):
            if len(output) != 2:
                raise MocoError(f"{self.name} gave {len(output)} views of an image, and training takes two.")
            output = output[view]
        if isinstance(output, Image.Image | np.ndarray):
            output = torch.from_numpy(np.atleast_3d(np.array(output))).permute(2, 0, 1)
        if not isinstance(output, Tensor) or output.ndim != 3:
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise MocoError(f"{self.name} must give an image or a tensor (channels, size, size); it gave {found}.")
        output = output.as_subclass(Tensor)
        return output / 255 if output.dtype == torch.uint8 else output.float()

    def check(self, image: Image.Image) -> None:
        for view in (0, 1):
            output = repeated(self.name, lambda view=view: self(image.copy(), view))  # type: ignore[misc]
            if self.moments:
                mean, std = (torch.tensor(values)[:, None, None] for values in self.moments)
                if (largest := (output * std + mean).max()) > 2:
                    raise MocoError(
                        f"{self.name} normalises values of up to {largest:.0f}, and evaluation would normalise values "
                        "from 0 to 1. Scale them first, as ToTensor or ToDtype(scale=True) does."
                    )
            elif not (output.min() > -0.25 and output.max() < 1.25):  # added noise may overshoot
                raise MocoError(
                    f"{self.name} gave values from {output.min():.2f} to {output.max():.2f}, but has no Normalize for "
                    "evaluation to follow. Give values from 0 to 1, and set data.mean and data.std."
                )
