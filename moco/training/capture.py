"""Runs the step: eagerly at first, and as a replayed graph once one has been shown to do the same.

Steps whose inputs are described alike are of one kind: plain, logged or refreshing, with a store filling or full.
Each kind runs twice eagerly, is recorded on its third turn, and on its fourth is compared with an eager step from the
same state. Only a later turn can show a number that the recording has frozen.
"""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from moco.data.inputs import Inputs, describe
from moco.distributed.job import Job
from moco.errors import MocoError, first_line
from moco.training.graphs import CudaGraphs
from moco.training.states import disagreement, on_host

log = logging.getLogger("moco")
_REHEARSED, _COMPARED = 2, 4
_KINDS = 16  # kept at once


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
        self._kinds: dict[Hashable, _Kind] = {}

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
        kind.turns += not eager
        if eager or kind.turns < _REHEARSED:
            return graphs.run(step)
        if kind.turns == _REHEARSED:
            result, problem = graphs.rehearse(step)
            self._agree(problem)
            return result
        if kind.replay is None:
            self._record(graphs, kind, step)
            return graphs.run(step)
        if kind.turns == _COMPARED:
            return self._compare(graphs, kind.replay, step)
        self.replays += 1
        return kind.replay()

    def _record(self, graphs: CudaGraphs, kind: _Kind, step: Callable[[], Any]) -> None:
        before, problem = on_host(self.state.state_dict()), None
        try:
            kind.replay = graphs.record(step)
        except Exception as error:  # a driver, a library or a user's layer can refuse in any way
            problem = f"recording it failed ({first_line(error)})"
        self.state.load_state_dict(before)
        self._agree(problem)

    def _compare(self, graphs: CudaGraphs, replay: Callable[[], Any], step: Callable[[], Any]) -> Any:
        before = on_host(self.state.state_dict())
        replay()
        found = on_host(self.state.state_dict())
        self.state.load_state_dict(before)
        result = graphs.run(step)
        part = disagreement(before, on_host(self.state.state_dict()), found)
        self._agree(part and f"a replay left {part} otherwise than an eager step")
        return result

    def _agree(self, problem: str | None) -> None:
        """Ranks give up together: they must go on taking the same number of steps."""
        if self.job.largest(int(problem is not None)):
            self.give_up(problem or "it failed on another rank")

    def release(self) -> None:
        """Before the process group ends: NCCL waits for every graph that holds one of its collectives to be gone."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self._kinds = {}

    def give_up(self, reason: str) -> None:
        if self.required:
            raise MocoError(f"train.graph=true, but the step cannot be captured: {reason}. Set train.graph=auto.")
        if self.graphs is not None:
            log.warning("The step runs eagerly, not as a CUDA graph: %s.", reason)
        self.graphs, self._kinds = None, {}
