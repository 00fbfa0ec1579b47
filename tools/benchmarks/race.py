"""Contenders in alternating rounds. Each has a process, so that memory and allocator settings are its own."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from moco.system.device import peak_memory_mb

Work = tuple[Callable[[], Any], int]  # one step, and the samples that it handles
Setup = Callable[[], Work]


@dataclass(frozen=True)
class Pace:
    device: torch.device
    rounds: int
    seconds: float  # of one round


@dataclass(frozen=True)
class Lap:
    rates: list[float]  # samples a second, in each round
    memory: float  # peak MB of the GPU, or of the main process

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def over(self, other: "Lap") -> str:
        ratios = [mine / theirs for mine, theirs in zip(self.rates, other.rates)]
        return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def _timed(step: Callable[[], Any], seconds: float, device: torch.device, one_core: bool = False) -> float:
    """Steps a second. On one core that is a second of CPU time, which other programs do not take from."""
    clock = time.process_time if one_core else time.perf_counter
    began, count = clock(), 0
    while not count or clock() - began < seconds:
        step()
        count += 1
    if device.type == "cuda":
        torch.cuda.synchronize()
    return count / (clock() - began)


def _contend(setup: Setup, pace: Pace, one_core: bool, lead_in: int, pipe: Connection) -> None:
    if one_core:
        torch.set_num_threads(1)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    step, samples = setup()
    for _ in range(2):
        step()
    pipe.send(None)
    while pipe.recv():
        for _ in range(lead_in):  # uses up what loaders fetched while the others ran
            _timed(step, 0, pace.device)
        pipe.send((samples * _timed(step, pace.seconds, pace.device, one_core), peak_memory_mb(pace.device)))


def race(contenders: dict[str, Setup], pace: Pace, one_core: bool = False, lead_in: int = 0) -> dict[str, Lap]:
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for name, setup in contenders.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_contend, args=(setup, pace, one_core, lead_in, theirs)))
        processes[-1].start()
        theirs.close()
    try:
        for pipe in pipes.values():
            pipe.recv()
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in pipes}
        for _ in range(pace.rounds):
            for name, pipe in pipes.items():
                pipe.send(True)
                results[name].append(pipe.recv())
        for pipe in pipes.values():
            pipe.send(False)
    finally:
        for process in processes:
            process.join(timeout=10)
            process.terminate()
    return {name: Lap([rate for rate, _ in found], found[-1][1]) for name, found in results.items()}
