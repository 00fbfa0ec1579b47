"""Photographs that are cropped on the GPU and, where they can be, decoded or kept there, beside the step."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Data
from moco.data.readers import decode, jpeg
from moco.data.readers.items import Rows
from moco.data.readers.stand_ins import StandIns
from moco.data.source import Seeds
from moco.data.sources.photographs import Photographs
from moco.data.views import crop_kernel
from moco.data.views.augment import Augmenter, draw_boxes
from moco.system.device import Aside, upload
from moco.system.kernels import trusted

log = logging.getLogger("moco")
_SHARE = 0.2  # of a GPU's free memory, that decoded images may take
_EACH = 16  # samples for a thread at a time
_UNKNOWN, _FOR_GPU, _FOR_HOST = range(3)
Read = bytes | np.ndarray  # a JPEG file, or pixels


def crops_there(augmenter: Augmenter) -> bool:
    variant = augmenter.channels, augmenter.spec["interpolation"], augmenter.size
    return trusted("crop", crop_kernel.kernel_trial, augmenter.device, *variant)


class OnGpu(Photographs):
    """The views are those of `Photographs` to within rounding."""

    def __init__(self, files: StandIns | Rows, augmenter: Augmenter, data: Data) -> None:
        super().__init__(files, augmenter, data)
        self.device, self._aside = augmenter.device, Aside(augmenter.device)
        self._thread = ThreadPoolExecutor(1, "crop")
        self._kept: Tensor | None = None  # the pixels of `decoded`
        self._routes: np.ndarray | None = None  # for each file, once it has been seen
        if isinstance(files, StandIns) and augmenter.channels == 3 and trusted("JPEG", jpeg.decoder_trial, self.device):
            self._routes = np.full(len(files.paths), _UNKNOWN, np.int8)

    def expect(self, rows: np.ndarray, reads: int) -> None:
        super().expect(rows, reads)
        if self.decoded is not None and self.decoded.pixels.nbytes <= _SHARE * self._aside.free_bytes():
            self._kept = torch.empty(len(self.decoded.pixels), dtype=torch.uint8, device=self.device)
            for start in range(0, len(self._kept), 1 << 26):
                self._kept[start : start + (1 << 26)] = torch.tensor(self.decoded.pixels[start : start + (1 << 26)])
            log.info("The decoded images are kept on the GPU (%.1f GB).", len(self._kept) / 1e9)

    def _read(self, row: int) -> Read:
        routes = self._routes
        if routes is not None and self.decoded is None and routes[row] != _FOR_HOST:
            with suppress(Exception):  # whatever is wrong with a file, the host's reader says it
                file = jpeg.whole_file(self.files.paths[row])  # type: ignore[union-attr]
                largest = decode.SLACK * self.augmenter.spec["decoded_side"]
                if file and (routes[row] == _FOR_GPU or jpeg.suits_a_gpu(file, largest)):
                    routes[row] = _FOR_GPU
                    return file
            routes[row] = _FOR_HOST
        return self._pixels(row)

    def _uploaded(self, arrays: list[np.ndarray]) -> list[Tensor]:
        sizes = [array.size for array in arrays]
        packed = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        np.concatenate([array.ravel() for array in arrays], out=packed.numpy())
        return [part.view(array.shape) for part, array in zip(upload(packed, self.device).split(sizes), arrays)]

    def _images(self, rows: np.ndarray, read: list[Read]) -> list[Tensor]:
        files = [one for one in read if isinstance(one, bytes)]
        arrays = [one for one in read if isinstance(one, np.ndarray)]
        try:
            decoded = iter(jpeg.decode_batch(files, self.device) if files else [])
        except RuntimeError:  # it does not say at which file
            return self._uploaded(list(self.pool.map(self._pixels, rows)))
        uploaded = iter(self._uploaded(arrays) if arrays else [])
        return [next(decoded if isinstance(one, bytes) else uploaded) for one in read]

    def _crop(self, rows: np.ndarray, seeds: Seeds, reading: Iterable[list[Read]] | None) -> Tensor:
        augmenter, read = self.augmenter, None if reading is None else list(chain.from_iterable(reading))
        with self._aside.working():
            if read is None:
                assert self._kept is not None and self.decoded is not None
                shapes, bands = self.decoded.shapes[rows], np.full(len(rows), augmenter.channels)
                addresses = self._kept.data_ptr() + self.decoded.offsets[rows]
                layouts = np.column_stack([shapes, addresses, shapes[:, 1] * bands, bands, np.ones_like(bands)])
            else:
                images = self._images(rows, read)  # held until the kernel has run
                layouts = crop_kernel.layouts(images)
            layouts, own = np.tile(layouts, (len(seeds), 1)), np.concatenate(list(seeds.values()))
            boxes = draw_boxes(own, layouts[:, 0], layouts[:, 1], augmenter.augment, anywhere=True)
            shape = (len(own), augmenter.size, augmenter.size, augmenter.channels)
            crops = torch.empty(shape, dtype=torch.uint8, device=self.device)
            crop_kernel.resized_crops(layouts, boxes, crops, augmenter.spec["interpolation"])
        return crops

    def fetch(self, rows: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        reading = None
        if self._kept is None or self.decoded is None or not self.decoded.shapes[rows].all():
            parts = np.split(rows, range(_EACH, len(rows), _EACH))
            reading = self.pool.map(lambda some: [self._read(row) for row in some], parts)
        cropping = self._thread.submit(self._crop, rows, seeds, reading)
        return lambda: list(self._aside.handed_over(cropping.result()).split(len(rows)))
