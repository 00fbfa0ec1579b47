"""Whether training images are decoded once, and where they are then kept. The pixels are the same either way."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from joblib import cpu_count
from PIL import __version__ as pillow_version

from moco.config.schema import Data
from moco.data.containers.container import Container
from moco.data.containers.decoded import Decoded
from moco.data.containers.upkeep import make_room, remove_old
from moco.data.content import state_keys
from moco.data.draws import subset
from moco.data.readers import decode
from moco.data.readers.sample import Sample
from moco.data.readers.stored import BadImage
from moco.data.source import Spec, fingerprint
from moco.data.sources.stores import workers
from moco.errors import MocoError
from moco.system.files import cache_folder

log = logging.getLogger("moco")
_VERSION = 1  # of how images are decoded
_SMALL_BYTES = 1 << 28  # decoded in a moment, so not worth a file
_PROBED, _AT_ONCE = 64, 128  # images
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # a container's


def _memory() -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def _name(samples: Sequence[Sample], rows: np.ndarray, spec: Spec) -> str:
    """Changes with any image, and with how it is decoded."""
    if isinstance(samples, Container) and not samples.has("path"):
        keys = samples.numbers("whole")[rows]
        shape = decode.bounded(samples[rows[0]], spec).shape  # the keys of arrays leave out how they are laid out
    else:
        keys, shape = state_keys([os.path.abspath(str(samples[row])) for row in rows]), ()
    return fingerprint(
        _VERSION, pillow_version, spec["channels"], spec["decoded_side"], len(samples), rows, keys, shape
    )


def _decoding(read: Callable[[int], np.ndarray], rows: np.ndarray, data: Data) -> Iterator[tuple[int, np.ndarray]]:
    pool, told = workers(data.workers or min(32, cpu_count())), time.monotonic()
    for start in range(0, len(rows), _AT_ONCE):
        some = rows[start : start + _AT_ONCE]
        yield from zip(some, pool.map(read, some))
        if time.monotonic() - told > 10:
            log.info("Decoded %s of %s images.", f"{start + len(some):,}", f"{len(rows):,}")
            told = time.monotonic()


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
            for partial in path.parent.glob(".*.partial"):  # of a writer that was killed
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


def _keep(samples: Sequence[Sample], rows: np.ndarray, spec: Spec, data: Data) -> Decoded | None:
    def read(row: int) -> np.ndarray:
        return decode.bounded(samples[row], spec)

    probed = workers(data.workers).map(read, rows[subset(len(rows), _PROBED)])
    needed = int(len(rows) * np.mean([image.nbytes for image in probed]))
    half, auto = _memory() // 2, data.cache == "auto"
    own = half // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if auto and needed > half:  # each step would read several times the files' bytes from the disk
        log.info("Decoded, the images would take %.0f GB, over half the memory. See data.cache.", needed / 1e9)
        return None
    if data.cache == "disk" or (auto and needed > min(_SMALL_BYTES, own // 2)):
        try:
            name = _name(samples, rows, spec)
            return _on_disk(name, _decoding(read, rows, data), len(samples), spec["channels"], needed)
        except (MocoError, OSError) as error:
            if not auto or isinstance(error, BadImage) or needed > own // 2:
                raise
            log.info("%s They are kept in memory instead.", error)
    if needed > own:
        raise MocoError(f"They would take {needed / 1e9:.1f} GB in each process. Set data.cache=disk.")
    return Decoded.in_memory(_decoding(read, rows, data), len(samples), spec["channels"], own)


def decoded_once(samples: Sequence[Sample], rows: np.ndarray, spec: Spec, data: Data, passes: float) -> Decoded | None:
    """These rows, ascending, which will be read `passes` times. None where they are decoded at each step instead."""
    if data.cache == "none" or (data.cache == "auto" and (data.stream or passes < 2)):
        return None
    try:
        return _keep(samples, rows, spec, data)
    except (MocoError, OSError) as error:  # a bad file is refused, or gets its stand-in, when its turn comes
        log.warning("The images are not cached, and are decoded at each step. %s", str(error).splitlines()[0])
        return None
