"""Images as a source, however they are held."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from moco.data.source import Classification, Draws, Items, Seeds, Source
from moco.data.sources.stores import Images


class ImageSource(Source):
    """`images` holds all splits; `train` and `held_out` are rows of it, and `labels` covers it all."""

    def __init__(
        self,
        images: Images,
        spec: dict[str, Any],
        train: np.ndarray,
        held_out: np.ndarray | None,
        labels: np.ndarray | None,
        classes: list[str],
        fingerprint: str,
    ) -> None:
        self.images, self.rows = images, train
        self.size, self.inputs, self.fingerprint = len(train), [spec], fingerprint
        self.resident = images.resident
        if labels is not None:
            self.labels = labels[train]
            if held_out is not None:
                everything = Items(len(labels), images.plain, labels=labels)
                self.benchmark = Classification(everything.take(train), everything.take(held_out), classes)

    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        return self.images.request(self.rows[ids], seeds)()

    def expect(self, reads: int) -> None:
        self.images.expect(self.rows, reads)

    def request(self, ids: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        return self.images.fetch(self.rows[ids], seeds)

    def draw(self, ids: np.ndarray, seeds: np.ndarray, view: int) -> Draws:
        return self.images.draw(self.rows[ids], seeds, view)

    def make(self, fetched: Any, draws: Draws, view: int) -> Tensor:
        return self.images.make(fetched, draws, view)
