"""Images whose views come from a foreign transform, each call seeded from its sample's draw."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from moco.data.source import Draws, Seeds
from moco.data.sources.stores import Images, workers
from moco.data.views.transforms import Transform
from moco.errors import MocoError
from moco.system.device import upload
from moco.system.seeding import reseed, seeded


class Transformed(Images):
    """Threads read ahead. The transform runs in the caller's, since it draws from the whole process's generators."""

    def __init__(self, images: Images, transform: Transform, threads: int | None) -> None:
        self.images, self.transform, self.augmenter, self.pool = images, transform, images.augmenter, workers(threads)
        if self.augmenter.spec.get("range"):
            raise MocoError(f"{transform.name} would get 8 bits of these deeper images. Use augment.views=standard.")
        transform.check(images.image(0))

    def image(self, row: int) -> Image.Image:
        return self.images.image(row)

    def _view(self, image: Image.Image, seed: int, view: int) -> Tensor:
        reseed(seed)
        output, wanted = self.transform(image.copy(), view), (self.augmenter.channels, *[self.augmenter.size] * 2)
        if output.shape != wanted:
            raise MocoError(
                f"{self.transform.name} gave a view of shape {tuple(output.shape)}, not {wanted} (see data.size)."
            )
        return output

    def fetch(self, rows: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        reading = self.pool.map(self.image, rows.tolist())

        def deliver() -> list[Tensor]:
            images = list(reading)
            with seeded(0):
                views = [
                    torch.stack([self._view(image, seed, view) for image, seed in zip(images, own.tolist())])
                    for view, own in seeds.items()
                ]
            return [upload(view, self.augmenter.device) for view in views]

        return deliver

    def draw(self, rows: np.ndarray, seeds: np.ndarray, view: int) -> Draws:
        return {}

    def make(self, fetched: Any, draws: Draws, view: int) -> Tensor:
        views = fetched.clone(memory_format=torch.channels_last)
        return views if self.transform.moments else self.augmenter.normalise(views)

    def plain(self, rows: np.ndarray) -> Tensor:
        return self.images.plain(rows)
