"""Photographs that are cropped on the GPU and, where they can be, decoded or kept there, beside the step."""

import io
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from moco.config.schema import Data
from moco.data.images import decode
from moco.data.images.formats import orientation_of
from moco.data.images.held import Streamed
from moco.data.images.survey import ImageFiles
from moco.data.source import Seeds
from moco.data.views import crop_kernel
from moco.data.views.augment import Augmenter, draw_boxes
from moco.system.device import Aside, free_bytes, upload
from moco.system.kernels import trusted

log = logging.getLogger("moco")
_SHARE = 0.2  # of a GPU's free memory, that decoded images may take
_EACH = 16  # samples for a thread at a time
_UNKNOWN, _FOR_GPU, _FOR_HOST = range(3)
Read = bytes | np.ndarray  # a JPEG file, or pixels


@cache
def _decoder() -> Callable[..., Any]:
    try:
        from torchcodec.decoders import decode_jpeg
    except (ImportError, OSError, RuntimeError):  # it needs torch 2.11, and torchvision has its own until then
        from torchvision.io import decode_jpeg  # type: ignore[no-redef]
    return decode_jpeg


def _packed(arrays: list[np.ndarray], device: torch.device) -> Tensor:
    """Bytes end to end, pinned for a GPU, or else each copy would wait."""
    packed = torch.empty(sum(array.size for array in arrays), dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.concatenate([array.ravel() for array in arrays], out=packed.numpy())
    return packed


def decode_batch(files: list[bytes], device: torch.device) -> list[Tensor]:
    """JPEG files to what Pillow would give, each (H, W, 3)."""
    packed = _packed([np.frombuffer(file, np.uint8) for file in files], device)
    images = _decoder()(list(packed.split([len(file) for file in files])), mode="RGB", device=device)
    return [image.permute(1, 2, 0) for image in images]


def _is_whole_jpeg(content: Any) -> bool:
    """A GPU would fill in one that is cut short."""
    return isinstance(content, bytes) and content.startswith(b"\xff\xd8") and content.endswith(b"\xff\xd9")


def suits_a_gpu(file: bytes, longest_short_side: float) -> bool:
    """Baseline, in colour, upright, and not so large that the host would decode it at a smaller scale."""
    image = Image.open(io.BytesIO(file), formats=["JPEG"])
    colour = image.mode == "RGB" and image.info.get("adobe_transform", 1) == 1  # stored as YCbCr
    baseline = image.format == "JPEG" and not image.info.get("progressive")
    return colour and baseline and min(image.size) <= longest_short_side and orientation_of(image) == 1


def decoder_trial(device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    coarse, file = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8), io.BytesIO()
    Image.fromarray(coarse).resize((131, 97), Image.Resampling.BICUBIC).save(file, "JPEG")
    return [decode_batch([file.getvalue()], device)[0].cpu()], [torch.tensor(np.asarray(Image.open(file)))]


def crops_there(augmenter: Augmenter) -> bool:
    variant = augmenter.channels, augmenter.spec.interpolation, augmenter.size
    return trusted("crop", crop_kernel.kernel_trial, augmenter.device, *variant)


class OnGpu(Streamed):
    """The views are the host's to within rounding."""

    def __init__(self, files: ImageFiles, augmenter: Augmenter, data: Data) -> None:
        super().__init__(files, augmenter, data)
        self.device, self._aside = augmenter.device, Aside(augmenter.device)
        self._thread = ThreadPoolExecutor(1, "crop", self._aside.adopt_thread)
        self._kept: Tensor | None = None  # the pixels of `decoded`
        self._routes: np.ndarray | None = None  # for each file, once it has been seen
        if augmenter.channels == 3 and trusted("JPEG", decoder_trial, self.device):
            self._routes = np.full(len(files.table), _UNKNOWN, np.int8)

    def expect(self, rows: np.ndarray, reads: int) -> None:
        super().expect(rows, reads)
        if self.decoded is None or self._kept is not None:
            return
        if self.decoded.pixels.nbytes <= _SHARE * free_bytes(self.device):
            self._kept = torch.empty(len(self.decoded.pixels), dtype=torch.uint8, device=self.device)
            for start in range(0, len(self._kept), 1 << 26):
                self._kept[start : start + (1 << 26)] = torch.tensor(self.decoded.pixels[start : start + (1 << 26)])
            log.info("The decoded images are kept on the GPU (%.1f GB).", len(self._kept) / 1e9)

    def _read(self, row: int) -> Read:
        routes = self._routes
        if routes is not None and self.decoded is None and routes[row] != _FOR_HOST:
            with suppress(Exception):  # whatever is wrong with a file, the host's reader says it
                file = self.files.sample(row).load()
                largest = decode.SLACK * (self.augmenter.spec.decoded_side or 0)
                if _is_whole_jpeg(file) and (routes[row] == _FOR_GPU or suits_a_gpu(file, largest)):
                    routes[row] = _FOR_GPU
                    return file
            routes[row] = _FOR_HOST
        return self._pixels(row)

    def _uploaded(self, arrays: list[np.ndarray]) -> list[Tensor]:
        parts = upload(_packed(arrays, self.device), self.device).split([array.size for array in arrays])
        return [part.view(array.shape) for part, array in zip(parts, arrays)]

    def _images(self, rows: np.ndarray, read: list[Read]) -> list[Tensor]:
        files = [one for one in read if isinstance(one, bytes)]
        arrays = [one for one in read if isinstance(one, np.ndarray)]
        try:
            decoded = iter(decode_batch(files, self.device) if files else [])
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
            crop_kernel.resized_crops(layouts, boxes, crops, augmenter.spec.interpolation)
        return crops

    def fetch(self, rows: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        reading = None
        if self._kept is None or self.decoded is None or not self.decoded.shapes[rows].all():
            parts = np.split(rows, range(_EACH, len(rows), _EACH))
            reading = self.pool.map(lambda some: [self._read(row) for row in some], parts)
        cropping = self._thread.submit(self._crop, rows, seeds, reading)
        return lambda: list(self._aside.handed_over(cropping.result()).split(len(rows)))
