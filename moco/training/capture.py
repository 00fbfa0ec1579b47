"""Runs the step: eagerly at first, and as a replayed CUDA graph once one has been shown to do the same.

Steps whose inputs have the same shapes are of one kind: plain, logged or refreshing, with a store filling or full.
Each kind runs twice eagerly, is recorded on its third turn, and on its fourth is compared with an eager step from the
same state. The comparison comes a turn later so that it exposes any Python number that the recording has frozen.
"""

import gc
import logging
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor

from moco.data.inputs import Inputs, describe, uploaded
from moco.distributed.job import Job
from moco.errors import MocoError, first_line
from moco.system.device import alone, free_bytes, join_second_stream

log = logging.getLogger("moco")
_REHEARSED, _COMPARED = 2, 4  # turns
_KINDS = 16  # kept at once
_AHEAD = 16  # replays that may be waiting, each of which holds pinned memory
_MARGIN = 1.15  # on a step's memory: two pools are cut up differently
_TOLERANCE = 0.05  # of what the step changes: a GPU adds gradients in no fixed order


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
    """The calls to CUDA. `Capture` decides when to make them."""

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
        """Run the step, and say where it waited for the GPU. That would break a recording midway."""
        with alone, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self.run(step)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        # torch has no category for this warning, only its text.
        waits = (w for w in caught if "called a synchronizing CUDA operation" in str(w.message))
        return result, next((f"it waits for the GPU at {wait.filename}:{wait.lineno}" for wait in waits), None)

    def memory(self) -> tuple[float, float]:
        """The bytes that eager work has needed since the last call, which are released, and those now free."""
        torch.cuda.synchronize(self.device)
        before = torch.cuda.memory_reserved(self.device)
        torch.cuda.empty_cache()  # a graph's pool cannot take what eager steps have left cached
        return before - torch.cuda.memory_reserved(self.device), free_bytes(self.device)

    def release(self) -> None:
        """Give back the pool, once its graphs are gone."""
        gc.collect()
        torch.cuda.empty_cache()

    def record(self, step: Callable[[], Any]) -> Callable[[], Any]:
        """A function that replays the step and returns its result, always in the same tensors."""
        graph = torch.cuda.CUDAGraph()
        with alone, _no_collection(), torch.cuda.stream(self.stream):
            torch.cuda.synchronize(self.device)
            # Other threads keep running: those that read data, and NCCL's watchdog.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = step()
            except BaseException:
                with suppress(RuntimeError):  # which would only say that there was an earlier error
                    join_second_stream(self.device)
                with suppress(RuntimeError):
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


class Stateful(Protocol):
    """Loading must write into the tensors that are there."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class _Kind:
    inputs: Inputs
    turns: int = 0
    replay: Callable[[], Any] | None = None


class Capture:
    """With no `graphs`, every step is eager. Where they are `required`, a failure is an error."""

    def __init__(
        self, state: Stateful, device: torch.device, graphs: CudaGraphs | None, required: bool, job: Job
    ) -> None:
        self.state, self.device, self.graphs, self.required, self.job = state, device, graphs, required, job
        self.replays = 0
        self._step_bytes = self._pool_bytes = 0.0
        self._kinds: dict[Hashable, _Kind] = {}

    @property
    def has_recorded(self) -> bool:
        """Whether graphs hold memory now."""
        return any(kind.replay for kind in self._kinds.values())

    def load(self, tree: Any) -> _Kind:
        """Put a step's inputs on the device, over those of the last step of its kind."""
        leaves: list[Any] = []
        name = describe(tree, leaves)
        kind = self._kinds[name] = self._kinds.pop(name) if name in self._kinds else _Kind(Inputs(tree, self.device))
        if len(self._kinds) > _KINDS:
            oldest = self._kinds.pop(next(iter(self._kinds)))
            if oldest.replay:  # torch frees cuBLAS's workspace with any graph, though the others still write into it
                kind = _Kind(kind.inputs)
                self._kinds = {name: kind}
        kind.inputs.fill(leaves)
        return kind

    def __call__(self, function: Callable[[Any], Any], tree: Any, eager: bool = False) -> Any:
        """`function` of the tree's tensors. Its result holds until the next call."""
        kind, graphs = self.load(tree), self.graphs
        step = partial(function, kind.inputs.tensors)
        if graphs is None:
            return step()
        if not eager:
            kind.turns += 1
        if eager or kind.turns < _REHEARSED:
            return graphs.run(step)
        if kind.turns == _REHEARSED:
            result, problem = graphs.rehearse(step)
            self._give_up_if(problem)
            return result
        if kind.replay is None:
            self._give_up_if(self._want_of_memory(graphs))
            if self.graphs:
                self._record(graphs, kind, step)
            return graphs.run(step)
        if kind.turns == _COMPARED:
            return self._compare(graphs, kind.replay, step)
        self.replays += 1
        return kind.replay()

    def once(self, function: Callable[[Any], Any], tree: Any) -> Any:
        """Eagerly, on inputs that are not kept."""
        step = partial(function, uploaded(tree, self.device))
        return step() if self.graphs is None else self.graphs.run(step)

    def _want_of_memory(self, graphs: CudaGraphs) -> str | None:
        """Eager steps still run between replays, so a step must fit twice: in the graphs' pool, and beside it."""
        released, free = graphs.memory()
        self._step_bytes = max(self._step_bytes, released)
        needed = _MARGIN * (2 * self._step_bytes - self._pool_bytes)
        self._pool_bytes = self._step_bytes
        if needed <= free:
            return None
        return f"a graph beside eager steps needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free"

    def _record(self, graphs: CudaGraphs, kind: _Kind, step: Callable[[], Any]) -> None:
        before, problem = on_host(self.state.state_dict()), None
        try:
            kind.replay = graphs.record(step)
        except Exception as error:  # a driver, a library or a user's layer can refuse in any way
            problem = f"recording it failed ({first_line(error)})"
        self.state.load_state_dict(before)
        self._give_up_if(problem)

    def _compare(self, graphs: CudaGraphs, replay: Callable[[], Any], step: Callable[[], Any]) -> Any:
        before = on_host(self.state.state_dict())
        replay()
        found = on_host(self.state.state_dict())
        self.state.load_state_dict(before)
        result = graphs.run(step)
        part = disagreement(before, on_host(self.state.state_dict()), found)
        self._give_up_if(part and f"a replay and an eager step differ in {part}")
        return result

    def _give_up_if(self, problem: str | None) -> None:
        """Ranks give up together: they must all take the same number of steps."""
        if self.job.largest(int(problem is not None)):
            self.give_up(problem or "it failed on another rank")

    def release(self) -> None:
        """Before the process group ends: NCCL waits for every graph that holds one of its collectives to be gone."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self._forget_graphs()

    def _forget_graphs(self) -> None:
        for kind in self._kinds.values():  # a caller may still hold one
            kind.replay = None
        self._kinds = {}
        if self.graphs is not None:
            self.graphs.release()

    def give_up(self, reason: str) -> None:
        if self.required:
            raise MocoError(f"train.graph=true, but the step cannot be captured: {reason}. Set train.graph=auto.")
        if self.graphs is not None:
            log.warning("The step runs eagerly, not as a CUDA graph: %s.", reason)
        self._forget_graphs()
        self.graphs = None


def on_host(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: on_host(value) for name, value in state.items()}
    return state.detach().to("cpu", copy=True) if isinstance(state, Tensor) else state


def _by_owner(state: dict[str, Any]) -> dict[str, list[Tensor]]:
    """Tensors grouped as `method.encoder` and so on, since a single tensor's change can be all rounding error."""
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for owner, content in state.items():
        for name, value in content.items() if isinstance(content, dict) else ():
            leaves: list[Tensor] = []
            describe(value, leaves)
            for leaf in leaves:
                parts[f"{owner}.{str(name).partition('.')[0]}"].append(leaf)
    return parts


def disagreement(
    before: dict[str, Any], expected: dict[str, Any], found: dict[str, Any], exactly: bool = False
) -> str | None:
    """Of two results of one step from the state `before`: the first part in which they differ."""
    first, wanted, got = map(_by_owner, (before, expected, found))
    for name in wanted:
        error = change = 0.0
        for start, one, other in zip_longest(first[name], wanted[name], got[name]):
            if one is None or other is None or one.shape != other.shape:
                return name
            if not one.is_floating_point():
                error += 0.0 if torch.equal(one, other) else float("inf")
            else:
                error += float((other - one).square().sum())
                change += float((one - start if start is not None and start.shape == one.shape else one).square().sum())
        if not error <= (0 if exactly else _TOLERANCE**2 * change):
            return name
    return None
