"""The calls to CUDA that capturing needs. `Capture` decides when to make them."""

import gc
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from moco.system.device import alone

_AHEAD = 16  # replays that may be waiting. With thousands, the driver has crashed.


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an earlier graph, as the garbage collector may at any time, would break a recording."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        gc.collect()  # an earlier run's graphs: freed later, they would take cuBLAS's workspace from under ours
        # Autograd and cuBLAS remember streams, so eager steps take the one that is recorded.
        self.device, self.stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()  # steps never run at once, so their graphs share memory
        self._waiting: deque[torch.cuda.Event] = deque()

    def run(self, step: Callable[[], Any]) -> Any:
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        try:
            with torch.cuda.stream(self.stream):
                return step()
        finally:
            torch.cuda.current_stream(self.device).wait_stream(self.stream)

    def rehearse(self, step: Callable[[], Any]) -> tuple[Any, str | None]:
        """Run the step, and say where it waited for the GPU. That would break a recording midway, which is messy."""
        with alone, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self.run(step)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        waits = (w for w in caught if "called a synchronizing CUDA operation" in str(w.message))
        return result, next((f"it waits for the GPU at {wait.filename}:{wait.lineno}" for wait in waits), None)

    def record(self, step: Callable[[], Any]) -> Callable[[], Any]:
        """A function that replays the step and returns its result, always in the same tensors."""
        graph = torch.cuda.CUDAGraph()
        with alone, _no_collection(), torch.cuda.stream(self.stream):
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()  # a graph's pool cannot take what eager steps have left cached
            # Other threads go on meanwhile: those that read data, and NCCL's watchdog.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = step()
            except BaseException:
                with suppress(RuntimeError):  # which would only say that there was an earlier error
                    graph.capture_end()
                raise
            graph.capture_end()

        def replay() -> Any:
            if len(self._waiting) == _AHEAD:
                self._waiting.popleft().synchronize()
            graph.replay()
            self._waiting.append(torch.cuda.current_stream(self.device).record_event())
            return result

        return replay


def graphs_for(device: torch.device) -> CudaGraphs | None:
    return CudaGraphs(device) if device.type == "cuda" else None
