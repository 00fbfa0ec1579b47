"""The two ways to hold images: on the device, or on disk."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from joblib import cpu_count
from PIL import Image
from torch import Tensor

from moco.config.schema import Data
from moco.data.inputs import uploaded
from moco.data.readers import decode
from moco.data.readers.items import Rows
from moco.data.readers.stand_ins import StandIns
from moco.data.source import Draws, Seeds
from moco.data.views.augment import Augmenter
from moco.errors import MocoError
from moco.system.device import upload

SMALL = 96  # pixels a side: such images are evaluated whole, and kept on the device if they fit
IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def image_spec(data: Data, channels: int, size: int, moments: tuple[list[float], list[float]]) -> dict[str, Any]:
    mean, std = (data.mean, data.std) if data.mean and data.std else moments
    if not len(mean) == len(std) == channels:
        raise MocoError(f"data.mean and data.std need {channels} values each, one for each channel.")
    return {
        "kind": "image",
        "channels": channels,
        "size": data.size or size,
        "centre_crop": data.centre_crop or 1.0,
        "squash": bool(data.squash),
        "interpolation": data.interpolation or "bilinear",
        "range": data.range,
        "mean": mean,
        "std": std,
        "crops": "anywhere",
    }


def for_photographs(spec: dict[str, Any], data: Data) -> dict[str, Any]:
    """With the usual centre crop of large images, unless another is set."""
    return spec if data.centre_crop or spec["size"] <= SMALL else spec | {"centre_crop": 0.875}


@cache
def workers(count: int | None) -> ThreadPoolExecutor:
    """Threads suffice, since Pillow decodes and resizes outside the interpreter lock."""
    share = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return ThreadPoolExecutor(count or max(1, min(16, share)), "decode")


class Images(ABC):
    """`fetch`, `draw` and `make` are a `Source`'s `request`, `draw` and `make`, by row."""

    augmenter: Augmenter
    resident = False

    @abstractmethod
    def fetch(self, rows: np.ndarray, seeds: Seeds) -> Callable[[], list[Any]]: ...

    @abstractmethod
    def draw(self, rows: np.ndarray, seeds: np.ndarray, view: int) -> Draws: ...

    @abstractmethod
    def make(self, fetched: Any, draws: Draws, view: int) -> Tensor: ...

    @abstractmethod
    def plain(self, rows: np.ndarray) -> Tensor:
        """Without augmentation, for evaluation."""

    @abstractmethod
    def image(self, row: int) -> Image.Image:
        """Whole, for a foreign transform."""

    def expect(self, rows: np.ndarray, reads: int) -> None:  # noqa: B027
        """Training is about to read these rows, `reads` times in all."""

    def request(self, rows: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        """Finished views."""
        fetching = self.fetch(rows, seeds)

        def finish(fetched: Any, view: int) -> Tensor:
            return self.make(fetched, uploaded(self.draw(rows, seeds[view], view), self.augmenter.device), view)

        return lambda: list(map(finish, fetching(), seeds))


class Resident(Images):
    resident = True

    def __init__(self, pixels: np.ndarray, augmenter: Augmenter) -> None:
        self.pixels, self.augmenter = torch.from_numpy(pixels).to(augmenter.device), augmenter

    def fetch(self, rows: np.ndarray, seeds: Seeds) -> Callable[[], list[None]]:
        return lambda: [None] * len(seeds)

    @cached_property
    def _on_host(self) -> np.ndarray:
        return self.pixels.cpu().numpy()

    def image(self, row: int) -> Image.Image:
        bands = self._on_host[row]
        return Image.fromarray(bands[0] if len(bands) == 1 else bands.transpose(1, 2, 0))

    def draw(self, rows: np.ndarray, seeds: np.ndarray, view: int) -> Draws:
        return {"rows": rows, "table": self.augmenter.draw(seeds, view, self.pixels.shape[2:])}

    def make(self, fetched: None, draws: Draws, view: int) -> Tensor:
        return self.augmenter.apply(self.pixels.index_select(0, draws["rows"]), draws["table"], view)

    def plain(self, rows: np.ndarray) -> Tensor:
        return self.augmenter.plain(self.pixels.index_select(0, upload(rows, self.pixels.device)))


class Streamed(Images):
    """Workers decode and crop; colour operations follow on the device."""

    def __init__(self, files: StandIns | Rows, augmenter: Augmenter, threads: int | None) -> None:
        self.files, self.augmenter, self.pool = files, augmenter, workers(threads)

    def image(self, row: int) -> Any:
        return self.files.read(partial(decode.decode, channels=self.augmenter.channels, spec=self.augmenter.spec), row)

    def _buffer(self, *leading: int) -> Tensor:
        size, pinned = self.augmenter.size, self.augmenter.device.type == "cuda"
        dtype = torch.float32 if self.augmenter.spec.get("range") else torch.uint8
        return torch.empty(*leading, self.augmenter.channels, size, size, dtype=dtype, pin_memory=pinned)

    def fetch(self, rows: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        augmenter, crops = self.augmenter, self._buffer(len(seeds), len(rows))
        target = crops.numpy()

        def load(place: int) -> None:
            own = [row[place] for row in seeds.values()]
            cut = partial(decode.random_crops, seeds=own, augment=augmenter.augment, spec=augmenter.spec)
            for view, crop in enumerate(self.files.read(cut, rows[place])):
                target[view, place] = crop

        loading = self.pool.map(load, range(len(rows)))

        def deliver() -> list[Tensor]:
            list(loading)
            return list(upload(crops, augmenter.device))

        return deliver

    def draw(self, rows: np.ndarray, seeds: np.ndarray, view: int) -> Draws:
        return {"table": self.augmenter.draw(seeds, view)}

    def make(self, fetched: Tensor, draws: Draws, view: int) -> Tensor:
        return self.augmenter.apply(fetched, draws["table"], view)

    def plain(self, rows: np.ndarray) -> Tensor:
        augmenter, crops = self.augmenter, self._buffer(len(rows))
        cut = partial(decode.centre_crop, spec=augmenter.spec)
        crops.numpy()[:] = list(self.pool.map(partial(self.files.read, cut), rows))
        return augmenter.plain(upload(crops, augmenter.device), cropped=True)
