"""Time kernels as they are served: whole calls back to back, on weights that are not in cache."""

from __future__ import annotations

import itertools
import math
import random
import time
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from tuner.measure.operands import Operands
from tuner.ops import get_operator

Launch = Callable[[Sequence[Tensor]], object]

_GRAPH_US = 300  # a replay's own cost, a few microseconds, must vanish beside its kernels'
_MAX_GRAPH_CALLS = 256
_CPU_SAMPLE_S = 0.002
_LEAST_ROUNDS = 7


class GraphTimer:
    """Replays a CUDA graph of many calls, so that the host's speed does not count."""

    def __init__(self, launch: Launch, operands: Operands) -> None:
        self._launch = launch  # it owns the scratch that the graph writes
        workload, rotation = operands.workload, operands.rotation
        op = get_operator(workload.op)
        # The same number of calls for every kernel of a workload, set by the fastest conceivable.
        floor_us = max(op.flops(workload) / 1e9, op.traffic(workload) / 4e6, 2)
        laps = math.ceil(_GRAPH_US / floor_us / len(rotation))
        self._calls = len(rotation) * max(min(laps, _MAX_GRAPH_CALLS // len(rotation)), 1)
        self._graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also collect garbage and empty the cache, at every trial.
        with torch.cuda.stream(_capture_stream()):
            torch.cuda.synchronize()
            launch(rotation[0])  # a library makes its handle and workspace for each stream
            self._graph.capture_begin()
            for arguments in itertools.islice(itertools.cycle(rotation), self._calls):
                launch(arguments)
            self._graph.capture_end()
        torch.cuda.synchronize()

    def sample(self) -> Callable[[], float]:
        """Queue a replay; the result gives its microseconds per call."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._graph.replay()
        end.record()

        def read() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) * 1e3 / self._calls

        return read


class ClockTimer:
    """Calls a CPU kernel until the clock has moved enough to be read."""

    def __init__(self, launch: Launch, operands: Operands) -> None:
        self._launch, self._rotation = launch, operands.rotation

    def sample(self) -> Callable[[], float]:
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < _CPU_SAMPLE_S or not calls:
            # One turn for all timers, or a kernel would find its rival's weights in cache.
            self._launch(self._rotation[next(_turns) % len(self._rotation)])
            calls += 1
        return lambda: elapsed * 1e6 / calls


_turns = itertools.count()
Timer = GraphTimer | ClockTimer


def make_timer(launch: Launch, operands: Operands) -> Timer:
    return (GraphTimer if operands.device.target == "cuda" else ClockTimer)(launch, operands)


def time_alone(timer: Timer, best_us: float | None) -> list[float]:
    """A trial's samples. One that is far behind the best so far gets no more than it needs."""
    warm_up, first = timer.sample(), timer.sample()
    quickest = min(warm_up(), first())
    if best_us is not None and quickest > 1.5 * best_us:
        return [quickest]
    reads = [timer.sample() for _ in range(6)]
    return [first(), *(read() for read in reads)]


def time_together(timers: Sequence[Timer], seconds: float) -> list[list[float]]:
    """Samples of each timer, interleaved in shuffled rounds so that drift falls on all alike."""
    start = time.perf_counter()
    for read in [timer.sample() for timer in timers]:
        read()
    rounds = min(max(round(seconds / (time.perf_counter() - start)), _LEAST_ROUNDS), 200)
    shuffle = random.Random(0).sample
    reads: list[list[Callable[[], float]]] = [[] for _ in timers]
    for done in range(rounds):
        if done >= _LEAST_ROUNDS and time.perf_counter() - start > 2 * seconds:
            break  # other work has taken the machine since the first round
        for index in shuffle(range(len(timers)), len(timers)):
            reads[index].append(timers[index].sample())
    return [[read() for read in own] for own in reads]


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
