"""The ways to hold images for training: on the device where they are small and alike, or else streamed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from moco.config.schema import Data
from moco.data.content import unique
from moco.data.images import decode
from moco.data.images.decoded import Decoded, decoded_once, workers
from moco.data.images.survey import ImageFiles
from moco.data.inputs import uploaded
from moco.data.source import Draws, Seeds
from moco.data.views import bytewise
from moco.data.views.augment import Augmenter, draw_boxes
from moco.data.views.transforms import Transform
from moco.errors import MocoError
from moco.system.device import on_gpu_path, upload
from moco.system.seeding import reseed, seeded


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

    def size(self, row: int) -> tuple[int, int]:
        return self.image(row).size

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

    def size(self, row: int) -> tuple[int, int]:
        return self.pixels.shape[3], self.pixels.shape[2]

    def draw(self, rows: np.ndarray, seeds: np.ndarray, view: int) -> Draws:
        return {"rows": rows, "table": self.augmenter.draw(seeds, view, self.pixels.shape[2:])}

    def make(self, fetched: None, draws: Draws, view: int) -> Tensor:
        return self.augmenter.apply(self.pixels.index_select(0, draws["rows"]), draws["table"], view)

    def plain(self, rows: np.ndarray) -> Tensor:
        return self.augmenter.plain(self.pixels.index_select(0, upload(rows, self.pixels.device)))


class Streamed(Images):
    """Workers decode and crop; colour operations follow on the device.

    With a `decoded_side`, crops (N, size, size, C) stay bytes, and are cut from `decode.bounded`, which `decoded` may
    hold. Without, Pillow cuts crops (N, C, size, size) from the whole image. Evaluation always reads the files.
    """

    decoded: Decoded | None = None

    def __init__(self, files: ImageFiles, augmenter: Augmenter, data: Data) -> None:
        self.files, self.augmenter, self.data, self.pool = files, augmenter, data, workers(data.workers)
        self.bytewise = bool(augmenter.spec.decoded_side) and not augmenter.spec.range

    def expect(self, rows: np.ndarray, reads: int) -> None:
        if self.bytewise and self.decoded is None:
            rows = unique(rows)
            self.decoded = decoded_once(self.files.table, rows, self.augmenter.spec, self.data, reads / len(rows))

    def image(self, row: int) -> Any:
        return self.files.read(partial(decode.decode, spec=self.augmenter.spec), row)

    def _pixels(self, row: int) -> np.ndarray:
        if self.decoded is not None and (image := self.decoded[row]).size:
            return image
        return self.files.read(partial(decode.bounded, spec=self.augmenter.spec), row)

    def _cut(self, row: int, seeds: np.ndarray, crops: np.ndarray) -> None:
        """Fills a crop for each seed."""
        augment, spec = self.augmenter.augment, self.augmenter.spec
        if not self.bytewise:
            crops[:] = self.files.read(partial(decode.random_crops, seeds=seeds, augment=augment, spec=spec), row)
            return
        image = self._pixels(row)
        for box, crop in zip(draw_boxes(seeds, image.shape[0], image.shape[1], augment, anywhere=True), crops):
            bytewise.resized_crop(image, box, spec.interpolation, crop)

    def _buffer(self, *shape: int) -> Tensor:
        dtype = torch.float32 if self.augmenter.spec.range else torch.uint8
        return torch.empty(shape, dtype=dtype, pin_memory=self.augmenter.device.type == "cuda")

    def fetch(self, rows: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        spec = self.augmenter.spec
        shape = (spec.size, spec.size, spec.channels) if self.bytewise else spec.shape
        crops = self._buffer(len(seeds), len(rows), *shape)
        loading = self.pool.map(self._cut, rows, np.stack(list(seeds.values()), 1), crops.numpy().swapaxes(0, 1))

        def deliver() -> list[Tensor]:
            list(loading)
            return list(upload(crops, self.augmenter.device))

        return deliver

    def draw(self, rows: np.ndarray, seeds: np.ndarray, view: int) -> Draws:
        return {"table": self.augmenter.draw(seeds, view)}

    def make(self, fetched: Tensor, draws: Draws, view: int) -> Tensor:
        if self.bytewise and not on_gpu_path(self.augmenter.device):
            return bytewise.apply(self.augmenter, fetched, draws["table"], view)
        return self.augmenter.apply(fetched.permute(0, 3, 1, 2) if self.bytewise else fetched, draws["table"], view)

    def plain(self, rows: np.ndarray) -> Tensor:
        augmenter, crops = self.augmenter, self._buffer(len(rows), *self.augmenter.spec.shape)
        cut = partial(decode.centre_crop, spec=augmenter.spec)
        crops.numpy()[:] = list(self.pool.map(partial(self.files.read, cut), rows))
        return augmenter.plain(upload(crops, augmenter.device), cropped=True)


class Transformed(Images):
    """Views from a foreign transform, each call seeded from its sample's draw.

    Threads read ahead. The transform runs in the caller's, since it draws from the whole process's generators.
    """

    def __init__(self, images: Images, transform: Transform, threads: int | None) -> None:
        self.images, self.transform, self.augmenter, self.pool = images, transform, images.augmenter, workers(threads)
        if self.augmenter.spec.range:
            raise MocoError(f"{transform.name} would get 8 bits of these deeper images. Use augment.views=standard.")
        transform.check(images.image(0))

    def image(self, row: int) -> Image.Image:
        return self.images.image(row)

    def _view(self, image: Image.Image, seed: int, view: int) -> Tensor:
        reseed(seed)
        # The first view is what evaluation follows. Each later one keeps the size that it had for the first image.
        sides = self.transform.shapes[view][1:] if view else (self.augmenter.size,) * 2
        output, wanted = self.transform(image, view), (self.augmenter.channels, *sides)
        if output.shape != wanted:
            advice = "Each view needs one size for all images" if view else "See data.size"
            raise MocoError(
                f"{self.transform.name} gave view {view} of shape {tuple(output.shape)}, not {wanted}. {advice}."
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
