"""Time kernels as they are served: whole calls back to back, on weights that are not in cache."""

import itertools
import os
import random
import time
from collections.abc import Callable, Sequence
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tuner.measure.graphs import capturing
from tuner.measure.memory import GRAPH_US, floor_us
from tuner.measure.operands import Operands
from tuner.measure.results import RETAKING_S, Timing
from tuner.schedules.toolchain.errors import MachineError
from tuner.workers.contention import Waits

Launch = Callable[[Sequence[Tensor]], object]

_CPU_SAMPLE_S = 0.002
_QUIET = 0.1  # the share of a sample's time that its threads may have waited for a core
_MOST_DOUBT = 0.25  # of its time, once it is corrected for longer waits
_BUSY_S, _LEAST_TRIES, _PAUSE_S = 10, 4, 0.01  # in which a quiet sample must come
_LEAST_ROUNDS, _MOST_ROUNDS = 7, 200
_HOPELESS = 4  # times slower than the fastest
_LONG_US = 5000
# A workload's graphs share the memory of their temporaries. With a pool each they would fill the
# GPU, since torch cannot take back a dead graph's during a capture.
_FIRST_GRAPHS: WeakKeyDictionary[Operands, torch.cuda.CUDAGraph] = WeakKeyDictionary()


class GraphTimer:
    """Replays a CUDA graph of many calls, so that the host's speed does not count."""

    def __init__(self, launch: Launch, operands: Operands) -> None:
        self._launch = launch  # it owns the scratch that the graph writes
        workload, rotation = operands.workload, operands.rotation
        self._sweep = _sweep(operands.device.cache_bytes)
        with torch.cuda.stream(_capture_stream()):
            torch.cuda.synchronize()
            launch(rotation[0])  # a library makes its handle and workspace for each stream
            # Every kernel of a workload makes the same calls, unless it is hopelessly slow.
            patience_us = _HOPELESS * floor_us(workload) + GRAPH_US
            if len(rotation) > 1 and _eager_us(launch, rotation[-1]) > patience_us:
                rotation = rotation[:1]
            self._calls = len(rotation)
            with capturing(_FIRST_GRAPHS.get(operands)) as self._graph:
                for arguments in rotation:
                    launch(arguments)
        _FIRST_GRAPHS.setdefault(operands, self._graph)
        torch.cuda.synchronize()

    def sample(self) -> Callable[[], float]:
        """Queue a replay; the result gives its microseconds per call."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._sweep.sum()  # reading it drives the last replay's weights out of L2
        start.record()
        self._graph.replay()
        end.record()

        def read() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) * 1e3 / self._calls

        return read


class ClockTimer:
    """Calls a CPU kernel until the clock has moved enough to be read.

    A sample is taken again if the threads had to wait for a core meanwhile. Their waits delayed it
    by at least their mean and at most their sum, so a later try is corrected if those are close.
    """

    def __init__(self, launch: Launch, operands: Operands) -> None:
        self._launch, self._rotation = launch, operands.rotation
        self._threads, self._deadline = operands.device.units, time.monotonic() + RETAKING_S

    def sample(self) -> Callable[[], float]:
        patience = min(time.monotonic() + _BUSY_S, self._deadline)
        # With more threads than cores they wait for each other, as they will when they serve.
        is_crowded = self._threads > len(os.sched_getaffinity(0))
        for tries in itertools.count(1):
            before = Waits.of()
            seconds, calls = self._calls()
            lost = Waits.of().lost_since(before)
            if is_crowded or lost <= _QUIET * seconds:
                break
            least = lost / self._threads
            if tries >= _LEAST_TRIES and lost < seconds and lost - least <= _MOST_DOUBT * seconds:
                seconds -= least
                break
            if tries >= _LEAST_TRIES and time.monotonic() > patience:
                advice = ", or tune for fewer --threads" * (self._threads > 1)
                raise MachineError(
                    "this machine is busy: other work kept taking its cores from the kernels;"
                    f" run this again when it is quiet{advice}"
                )
            time.sleep(_pause(0, _PAUSE_S))  # Linux places a thread anew when it wakes
        return lambda: seconds * 1e6 / calls

    def _calls(self) -> tuple[float, int]:
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < _CPU_SAMPLE_S or not calls:
            # One turn for all timers, or a kernel would find its rival's weights in cache.
            self._launch(self._rotation[next(_turns) % len(self._rotation)])
            calls += 1
        return elapsed, calls


_pause = random.Random(0).uniform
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
    is_long = isinstance(timer, GraphTimer) and quickest > _LONG_US
    reads = [timer.sample() for _ in range(2 if is_long else 6)]
    return [first(), *(read() for read in reads)]


def time_together(
    timers: Sequence[Timer], seconds: float, enough: float = 0, aside: Sequence[int] = ()
) -> list[list[float]]:
    """Samples of each timer, interleaved in shuffled rounds so that drift falls on all alike.

    The timers at the places `aside` cannot win, so no other is dropped for being behind them.
    """
    racing = [at for at in range(len(timers)) if at not in aside] or aside
    warm_up = [read() for read in [timer.sample() for timer in timers]]
    reads = [[timer.sample()] for timer in timers]
    pairs = [sorted((warm, own[0]())) for warm, own in zip(warm_up, reads, strict=True)]
    to_beat = min(pairs[at][1] for at in racing)  # so that one lucky sample drops nobody
    rivals = [index for index, (quicker, _) in enumerate(pairs) if quicker <= _HOPELESS * to_beat]
    shuffle, start = random.Random(0).sample, time.perf_counter()
    for done in range(1, _MOST_ROUNDS):
        if done == _LEAST_ROUNDS and enough and _noise([reads[at] for at in racing]) < enough:
            break
        if done >= _LEAST_ROUNDS and time.perf_counter() - start > seconds:
            break
        last = reads[rivals[0]][-1]
        for index in shuffle(rivals, len(rivals)):
            reads[index].append(timers[index].sample())
        last()  # the host stays one round ahead, so that its clock tells the device's time
    return [[read() for read in own] for own in reads]


def _eager_us(launch: Launch, arguments: Sequence[Tensor]) -> float:
    """The quicker of two calls, since the host may be held up in one."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        launch(arguments)
        torch.cuda.current_stream().synchronize()
        times.append((time.perf_counter() - start) * 1e6)
    return min(times)


def _noise(reads: Sequence[Sequence[Callable[[], float]]]) -> float:
    """The most that any timer has that is near enough to the fastest to matter."""
    timings = [Timing.of([read() for read in own]) for own in reads]
    fastest = min(timing.latency_us for timing in timings)
    return max(timing.noise for timing in timings if timing.latency_us < 1.1 * fastest)


@cache
def _sweep(cache_bytes: int) -> Tensor:
    return torch.zeros(cache_bytes // 2, dtype=torch.float32, device="cuda")  # twice L2


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
