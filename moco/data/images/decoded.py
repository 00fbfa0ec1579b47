"""Training images that are decoded once, and kept end to end in memory or in a mapped file. The pixels are the same."""

import io
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock, Timeout
from joblib import cpu_count
from PIL import __version__ as pillow_version

from moco.config.schema import Data
from moco.data.cache import in_use, made_in, make_room, remove_old
from moco.data.content import fingerprint
from moco.data.draws import subset
from moco.data.images import decode
from moco.data.images.formats import BadImage
from moco.data.readers.files import samples_of
from moco.data.spec import ImageSpec
from moco.data.table import SampleTable
from moco.errors import MocoError, first_line
from moco.system.files import atomic, cache_folder
from moco.system.printing import Ticker

log = logging.getLogger("moco")
_VERSION = 1  # of how images are decoded
_SMALL_BYTES = 1 << 28  # decoded in a moment, so not worth a file
_PROBED, _AT_ONCE = 64, 128  # images
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # a container's
_SIDE = np.dtype("<i4")


@cache
def workers(count: int | None) -> ThreadPoolExecutor:
    """Threads suffice, since Pillow decodes and resizes outside the interpreter lock."""
    share = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return ThreadPoolExecutor(count or max(1, min(16, share)), "decode")


def _write(file: BinaryIO, images: Iterable[tuple[int, np.ndarray]], count: int, room: int) -> np.ndarray:
    shapes = np.zeros((count, 2), _SIDE)
    for row, image in images:
        if file.tell() + image.nbytes + shapes.nbytes > room:
            raise MocoError(f"They take more than the {room / 1e9:.1f} GB that there is room for.")
        file.write(np.ascontiguousarray(image).data)
        shapes[row] = image.shape[:2]
    return shapes


@dataclass(frozen=True)
class Decoded:
    """Image i is (height, width, channels) from `offsets[i]` on. A row that is not kept has the shape (0, 0)."""

    pixels: np.ndarray  # uint8, flat
    offsets: np.ndarray  # (N,) int64
    shapes: np.ndarray  # (N, 2) int64: height and width
    channels: int

    @classmethod
    def _of(cls, pixels: np.ndarray, shapes: np.ndarray, channels: int) -> "Decoded":
        sizes = shapes.prod(1, dtype=np.int64) * channels
        if sizes.sum() != len(pixels):
            raise ValueError("the shapes are not those of the pixels")
        return cls(pixels, sizes.cumsum() - sizes, shapes.astype(np.int64), channels)

    @classmethod
    def in_memory(cls, images: Iterable[tuple[int, np.ndarray]], count: int, channels: int, room: int) -> "Decoded":
        """From images with their rows, ascending, of `count` rows in all. They may take `room` bytes."""
        buffer = io.BytesIO()
        shapes = _write(buffer, images, count, room)
        return cls._of(np.frombuffer(buffer.getbuffer(), np.uint8), shapes, channels)

    @staticmethod
    def save(path: Path, images: Iterable[tuple[int, np.ndarray]], count: int, room: int) -> None:
        with atomic(path) as file:
            file.write(_write(file, images, count, room).tobytes())

    @classmethod
    def mapped(cls, path: Path, count: int, channels: int) -> "Decoded | None":
        """None unless the file is whole. The map holds its lock, and the system one copy for all processes."""
        with suppress(OSError, ValueError), in_use(path) as file:
            content = np.asarray(np.memmap(file, np.uint8, "r"))
            pixels, shapes = np.split(content, [-2 * count * _SIDE.itemsize])
            return cls._of(pixels, shapes.copy().view(_SIDE).reshape(count, 2), channels)
        return None

    def __getitem__(self, row: int) -> np.ndarray:
        start, (height, width) = self.offsets[row], self.shapes[row]
        return self.pixels[start : start + height * width * self.channels].reshape(height, width, self.channels)


def _memory() -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def _decoding(read: Callable[[int], np.ndarray], rows: np.ndarray, data: Data) -> Iterator[tuple[int, np.ndarray]]:
    pool, ticker = workers(data.workers or min(32, cpu_count())), Ticker("Decoding images", len(rows))
    for start in range(0, len(rows), _AT_ONCE):
        some = rows[start : start + _AT_ONCE]
        yield from zip(some, pool.map(read, some))
        ticker.advance(len(some))


def _on_disk(name: str, images: Iterator[tuple[int, np.ndarray]], count: int, channels: int, needed: int) -> Decoded:
    """One process writes at a time, and the other ranks then find its file."""
    path = cache_folder() / "decoded" / f"{name}.pixels"
    if (found := Decoded.mapped(path, count, channels)) is not None:
        return found
    path.parent.mkdir(exist_ok=True)
    lock = FileLock(path.with_name("writing.lock"))
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another process that decodes images into %s.", path.parent)
        held = lock.acquire()
    with held:
        if (found := Decoded.mapped(path, count, channels)) is None:
            for partial in made_in("decoded"):
                if partial.suffix == ".partial":  # of a writer that was killed
                    partial.unlink()
            remove_old()
            if needed > (room := make_room(path.parent, needed)):
                raise MocoError(f"{path.parent} has room for {max(0, room) / 1e9:.1f} GB: XDG_CACHE_HOME moves it.")
            log.info("Decoding the images once, into %s (about %.1f GB).", path, needed / 1e9)
            Decoded.save(path, images, count, room)
            found = Decoded.mapped(path, count, channels)
    if found is None:
        raise MocoError(f"{path} cannot be mapped: XDG_CACHE_HOME moves it.")
    return found


def _keep(table: SampleTable, rows: np.ndarray, spec: ImageSpec, data: Data) -> Decoded | None:
    sample = samples_of(table)

    def read(row: int) -> np.ndarray:
        return decode.bounded(sample(row), spec)

    probed = workers(data.workers).map(read, rows[subset(len(rows), _PROBED)])
    needed = int(len(rows) * np.mean([image.nbytes for image in probed]))
    half, auto = _memory() // 2, data.cache == "auto"
    own = half // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if auto and needed > half:  # each step would read several times the files' bytes from the disk
        log.info("Decoded, the images would take %.0f GB, over half the memory. See data.cache.", needed / 1e9)
        return None
    if data.cache == "disk" or (auto and needed > min(_SMALL_BYTES, own // 2)):
        try:
            layouts = [file.pixels.shape for file in table.files if file.pixels is not None]  # which keys leave out
            images = len(table), rows, table.cells["key"].to_numpy()[rows], layouts
            name = fingerprint(_VERSION, pillow_version, spec.channels, spec.decoded_side, *images)
            return _on_disk(name, _decoding(read, rows, data), len(table), spec.channels, needed)
        except (MocoError, OSError) as error:
            if not auto or isinstance(error, BadImage) or needed > own // 2:
                raise
            log.info("%s They are kept in memory instead.", error)
    if needed > own:
        raise MocoError(f"They would take {needed / 1e9:.1f} GB in each process. Set data.cache=disk.")
    return Decoded.in_memory(_decoding(read, rows, data), len(table), spec.channels, own)


def decoded_once(table: SampleTable, rows: np.ndarray, spec: ImageSpec, data: Data, passes: float) -> Decoded | None:
    """These rows, ascending, which will be read `passes` times. None where they are decoded at each step instead."""
    if data.cache == "none" or (data.cache == "auto" and (data.stream or passes < 2)):
        return None
    try:
        return _keep(table, rows, spec, data)
    except (MocoError, OSError) as error:  # a bad file is refused, or gets its stand-in, when its turn comes
        log.warning("The images are not cached, and are decoded at each step. %s", first_line(error))
        return None
