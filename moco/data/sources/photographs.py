"""Streamed images of 8 bits, kept as bytes all the way and, where it pays, decoded only once."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Data
from moco.data.containers.decoded import Decoded
from moco.data.readers import decode
from moco.data.readers.items import Rows
from moco.data.readers.stand_ins import StandIns
from moco.data.source import Draws, Seeds
from moco.data.sources.caching import decoded_once
from moco.data.sources.stores import Streamed
from moco.data.views import bytewise
from moco.data.views.augment import Augmenter, draw_boxes
from moco.system.device import on_gpu_path, upload


class Photographs(Streamed):
    """Training views are cut from `decode.bounded`, whether `decoded` holds that or not. Evaluation reads the files."""

    decoded: Decoded | None = None

    def __init__(self, files: StandIns | Rows, augmenter: Augmenter, data: Data) -> None:
        super().__init__(files, augmenter, data.workers)
        self.data = data

    def expect(self, rows: np.ndarray, reads: int) -> None:
        if isinstance(self.files, StandIns):  # nothing tells when a user's data set has changed
            rows = np.unique(rows)
            self.decoded = decoded_once(self.files.paths, rows, self.augmenter.spec, self.data, reads / len(rows))

    def _pixels(self, row: int) -> np.ndarray:
        if self.decoded is not None and (image := self.decoded[row]).size:
            return image
        return self.files.read(partial(decode.bounded, spec=self.augmenter.spec), row)

    def fetch(self, rows: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        """Crops (N, size, size, C) for each view."""
        augmenter, own = self.augmenter, np.stack(list(seeds.values()), 1)
        shape = (len(seeds), len(rows), augmenter.size, augmenter.size, augmenter.channels)
        crops = torch.empty(shape, dtype=torch.uint8, pin_memory=augmenter.device.type == "cuda")
        target = crops.numpy()

        def load(place: int) -> None:
            image = self._pixels(rows[place])
            boxes = draw_boxes(own[place], image.shape[0], image.shape[1], augmenter.augment, anywhere=True)
            for view, box in enumerate(boxes):
                bytewise.resized_crop(image, box, augmenter.spec["interpolation"], target[view, place])

        loading = self.pool.map(load, range(len(rows)))

        def deliver() -> list[Tensor]:
            list(loading)
            return list(upload(crops, augmenter.device))

        return deliver

    def make(self, fetched: Tensor, draws: Draws, view: int) -> Tensor:
        if on_gpu_path(self.augmenter.device):
            return super().make(fetched.permute(0, 3, 1, 2), draws, view)
        return bytewise.apply(self.augmenter, fetched, draws["table"], view)
