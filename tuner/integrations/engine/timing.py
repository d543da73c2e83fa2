"""Time a few functions in turns, in the little time that an engine's start can spare."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from tuner.measure.graphs import capturing

Run = Callable[[], object]

_ROUNDS, _FEW_ROUNDS = 5, 2
_SLOW_US = 2_000  # so long that two rounds agree
_CLEAR_LEAD = 1.1


class Stopwatch:
    """Its graphs share their memory, which is free again once it is dropped."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._first: torch.cuda.CUDAGraph | None = None  # it keeps the pool alive
        if self._on_gpu:
            cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
            self._sweep = torch.zeros(cache_bytes // 2, device=device)  # twice L2
            self._stream = torch.cuda.Stream()

    def times_us(self, runs: Sequence[Run], in_graphs: bool = True) -> list[float]:
        """The best time of each. Outside graphs, that includes waiting for the host."""
        if self._on_gpu and in_graphs:
            runs = [self._captured(run).replay for run in runs]
        else:
            for run in runs:
                run()
        sample = partial(self._on_device, in_graphs) if self._on_gpu else _on_host
        best = [float("inf")] * len(runs)
        for done in range(1, _ROUNDS + 1):
            reads = [*map(sample, runs)]
            best = [min(least, read()) for least, read in zip(best, reads, strict=True)]
            is_settled = min(best) > _SLOW_US or max(best) > _CLEAR_LEAD * min(best)
            if done >= _FEW_ROUNDS and is_settled:
                break
        return best

    def _captured(self, run: Run) -> torch.cuda.CUDAGraph:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run()  # libraries make their handles and load their kernels
            with capturing(self._first) as graph:
                run()
        torch.cuda.synchronize()
        self._first = self._first or graph
        return graph

    def _on_device(self, in_graph: bool, run: Run) -> Callable[[], float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._sweep.sum()  # it drives the weights out of L2, and lets the host run ahead
        if not in_graph:
            torch.cuda.synchronize()
        start.record()
        run()
        end.record()

        def read() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) * 1e3

        return read


def _on_host(run: Run) -> Callable[[], float]:
    start = time.perf_counter()
    run()
    elapsed_us = (time.perf_counter() - start) * 1e6
    return lambda: elapsed_us
