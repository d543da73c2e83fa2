"""A race on the CPU between libraries that each have threads of their own."""

import random
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from statistics import median

from tools.benchmark import winners
from tools.benchmark.results import Result
from tuner.measure.operands import Operands, compare
from tuner.ops import Workload, get_operator
from tuner.ops.core.operator import Tolerance
from tuner.schedules import TEMPLATES
from tuner.schedules.cpu import peaks
from tuner.search.session import Session

Turn = Callable[[int], object]  # a call on that copy of the weights

_ROUNDS, _SAMPLE_S = 15, 0.02
_GLANCE_S, _GLANCES = 0.02, 100


def against(peers: Callable[[Operands], Mapping[str, Turn]], tolerance: Tolerance) -> object:
    """Make a suite's `tune`, which races peers whose results must be within `tolerance`."""
    return partial(winners.tune, partial(_race, peers, tolerance), "cpu")


def _race(
    peers: Callable[[Operands], Mapping[str, Turn]],
    tolerance: Tolerance,
    session: Session,
    workload: Workload,
) -> Result:
    op, device = get_operator(workload.op), session.device
    data = Operands(workload, device, seed=0)
    (kernel,) = winners.checked(session, data, {})
    theirs = peers(data)
    for name, turn in theirs.items():
        compare(f"{name}'s y", turn(0), data.arguments[-1].double(), tolerance)  # type: ignore[arg-type]

    read, flops = peaks.reading(device), {}
    turns: dict[str, Turn] = {
        "ours": lambda at: kernel(*data.rotation[at]),
        "memory": lambda at: read(data.rotation[at][1]),
    }
    if workload.op == "gemm" and TEMPLATES["cpu.panel_gemm"].applies(workload, device):
        for dtype in dict.fromkeys((workload.dtype, "fp32")):  # some CPUs widen bf16 faster
            multiply, flops[dtype] = peaks.arithmetic(device, dtype)
            turns[dtype] = partial(lambda loop, at: loop(), multiply)
    times = _time({**turns, **theirs}, len(data.rotation), threaded=device.units > 1)
    floor_us = times["memory"] * op.traffic(workload) / data.arguments[1].nbytes
    if flops:
        each_us = min(times[dtype] / made for dtype, made in flops.items())
        floor_us = max(floor_us, each_us * op.flops(workload))
    result = winners.result(session, workload, [times["ours"]] * 2, {n: times[n] for n in theirs})
    has_amx = workload.op == "gemm" and TEMPLATES["cpu.amx_gemm"].applies(workload, device)
    return replace(result, roofline=0 if has_amx else round(floor_us / times["ours"], 3))


def _settle() -> None:
    """Wait until the last library's idle threads stop spinning, and so leave their cores."""
    for _ in range(_GLANCES):
        before = time.process_time()
        time.sleep(_GLANCE_S)
        if time.process_time() - before < _GLANCE_S / 20:
            return
    raise RuntimeError("idle threads keep spinning; unset OMP_WAIT_POLICY and GOMP_SPINCOUNT")


def _time(turns: Mapping[str, Turn], copies: int, threaded: bool) -> dict[str, float]:
    """Return median microseconds over shuffled rounds. An untimed call precedes each sample."""
    samples: dict[str, list[float]] = {name: [] for name in turns}
    shuffle, numbers = random.Random(0).sample, count()
    for _ in range(_ROUNDS):
        for name in shuffle(list(turns), len(turns)):
            if threaded:
                _settle()
            turns[name](next(numbers) % copies)
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < _SAMPLE_S:
                turns[name](next(numbers) % copies)
                calls += 1
            samples[name].append(elapsed * 1e6 / calls)
    return {name: median(own) for name, own in samples.items()}
