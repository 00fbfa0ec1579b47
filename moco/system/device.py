"""What differs between a CPU and a GPU."""

import ctypes
import math
import platform
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

from moco.errors import MocoError
from moco.system import gpus
from moco.system.private import cpu_has_bf16

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Device types that take the code written for GPUs: few, large operations, and no value read back. That code is right
# on a CPU too, only slower, so tests and benchmarks add "cpu".
GPU_PATH = {"cuda"}
alone = threading.Lock()  # held while a step is rehearsed or recorded, and by other threads while they use the GPU


def on_gpu_path(device: torch.device) -> bool:
    return device.type in GPU_PATH


def _has_code_for(index: int) -> bool:
    """Machine code serves later cards of its own generation, and PTX all later ones."""
    major, minor = torch.cuda.get_device_capability(index)
    for architecture in torch.cuda.get_arch_list():
        kind, _, number = architecture.partition("_")
        if not number:  # AMD's
            return True
        built = divmod(int(number.rstrip("af")), 10)
        if built <= (major, minor) and (kind == "compute" or built[0] == major):
            return True
    return False


def unusable_gpu(index: int = 0) -> str | None:
    """What is wrong and what to do, if the machine has a GPU that this torch cannot use."""
    if torch.cuda.is_available() and (index >= torch.cuda.device_count() or _has_code_for(index)):
        return None
    if not (cards := gpus.cards()):
        return None
    card, cuda = cards[min(index, len(cards) - 1)], torch.version.cuda
    built = f"built for CUDA {cuda}" if cuda else "built without CUDA"
    return (
        f"This machine has a {card.name} with driver {card.driver}, which torch {torch.__version__}, {built}, cannot "
        f"use. {gpus.remedy(cards, cuda)}, or set train.device=cpu."
    )


def choose_device(setting: str, local_rank: int = 0) -> torch.device:
    index = int(setting.partition(":")[2] or 0) + local_rank
    if setting != "cpu" and (problem := unusable_gpu(index)):
        raise MocoError(problem)
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if index >= torch.cuda.device_count():
        raise MocoError(
            f"train.device={setting} needs GPU {index}, and this machine shows {torch.cuda.device_count()}. "
            "Start one process a GPU, or set train.device=cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_precision(setting: str, device: torch.device) -> str:
    if setting != "auto":
        return setting
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return "bf16" if cpu_has_bf16() else "fp32"


def tune_process(device: torch.device, precision: str) -> None:
    """Process-wide speed settings, for the commands. The library parts never call this."""
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = precision != "fp32"
        torch.set_float32_matmul_precision("highest" if precision == "fp32" else "high")
    else:
        _keep_freed_blocks(1 << 30)


def _keep_freed_blocks(size: int) -> None:
    """glibc hands each larger activation back to the kernel, and the next step faults its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, size)


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Host values on the device, without waiting for it."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.ascontiguousarray(values))
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copy_by_kernel(target: Tensor, source: Tensor) -> Tensor:
    """`copy_` of like tensors becomes a copy node in a CUDA graph, and graphs with large ones have crashed."""
    if on_gpu_path(target.device) and target.dtype == source.dtype and not torch.compiler.is_compiling():
        return torch.mul(source, 1, out=target)
    return target.copy_(source)


@cache
def _second_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def in_second_stream[T](work: Callable[[], T], device: torch.device, overlap: bool = True) -> Callable[[], T]:
    """Start `work`, on a GPU in a stream of its own. Call the result to have later work wait for it."""
    if device.type != "cuda" or not overlap:
        done = work()
        return lambda: done
    stream = _second_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        result = work()

    def join() -> T:
        torch.cuda.current_stream(device).wait_stream(stream)
        return result

    return join


def join_second_stream(device: torch.device) -> None:
    """For a recording that fails midway. CUDA cannot end one while a stream is still forked from it."""
    stream = _second_stream(device)
    with torch.cuda.stream(stream):
        forked = torch.cuda.is_current_stream_capturing()
    if forked:
        torch.cuda.current_stream(device).wait_stream(stream)


def free_bytes(device: torch.device) -> float:
    """What this process could still reserve on a GPU, also under a cap on its share."""
    if device.type != "cuda":
        return math.inf
    free, whole = torch.cuda.mem_get_info(device)
    return min(free, torch.cuda.get_per_process_memory_fraction(device) * whole - torch.cuda.memory_reserved(device))


class Aside:
    """For a thread that prepares tensors on a GPU while steps run, in a stream that goes before theirs."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._on_gpu = device, device.type == "cuda"
        self._stream = torch.cuda.Stream(device, priority=-1) if self._on_gpu else None

    def adopt_thread(self) -> None:
        """Call this first in that thread. It would otherwise start on GPU 0, and open a context there."""
        if self._on_gpu:
            torch.cuda.set_device(self.device)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Ends once the GPU has done the work."""
        with alone, torch.cuda.stream(self._stream):
            yield
            if self._on_gpu:
                done = torch.cuda.Event(blocking=True)
                done.record()
                done.synchronize()

    def handed_over(self, tensor: Tensor) -> Tensor:
        """Call this in the thread that will use it."""
        if self._on_gpu:
            tensor.record_stream(torch.cuda.current_stream(self.device))
        return tensor


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


class Stopwatch:
    """Adds up the device's time over stretches of work. Only reading it waits for a GPU."""

    def __init__(self, device: torch.device, seconds: float = 0.0) -> None:
        self._on_gpu = device.type == "cuda"
        self._seconds = seconds
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def running(self, on_host: bool = False) -> Iterator[None]:
        if self._on_gpu and not on_host:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            yield
            end.record()
            self._events.append((start, end))
        else:
            began = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - began

    @property
    def seconds(self) -> float:
        while self._events:
            start, end = self._events.pop()
            end.synchronize()
            self._seconds += start.elapsed_time(end) / 1000
        return self._seconds


@contextmanager
def restoring_torch_settings() -> Iterator[None]:
    """Undoes `tune_process` and `choose_device` on leaving, for a process that is the user's."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.allow_tf32, torch.get_float32_matmul_precision()
    index = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32, precision = before
        torch.set_float32_matmul_precision(precision)
        _keep_freed_blocks(1 << 25)  # glibc's own cannot be read. It grows to this.
        if index is not None:
            torch.cuda.set_device(index)
