"""Host time per call of `tuner.gemm` and of torch's `linear`, and the command line's start-up.

    python -m tools.host_cost

It tunes a few small workloads into a temporary database. Their kernels take less time than a call
does, so on a GPU the clock sees only the host.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

import tuner

CALLS, ROUNDS = 200, 101


def per_call_us(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Medians of interleaved batches, each short enough not to fill the GPU's launch queue."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, samples, strict=True):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            own.append((time.perf_counter() - start) / CALLS * 1e6)
    return [statistics.median(own) for own in samples]


def start_up_s(*arguments: str) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "tuner", *arguments], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def report(backend: str) -> None:
    os.environ["TUNER_BACKENDS"] = backend
    device, size = ("cuda", 256) if torch.cuda.is_available() else ("cpu", 8)
    make = partial(torch.randn, device=device, dtype=torch.bfloat16)
    x, w, bias = make(size, size), make(size, size), make(size)
    cases = {"2-D": (x, w), "bias": (x, w, bias), "3-D": (x.view(2, -1, size), w)}
    for name, tensors in cases.items():
        with tuner.autotune(trials=4):
            tuner.gemm(*tensors)
        functions: list[Callable[..., object]] = [tuner.gemm, torch.nn.functional.linear]
        ours, theirs = per_call_us([partial(function, *tensors) for function in functions])
        print(f"{backend:8} {name:4}  tuner.gemm {ours:5.1f} us  linear {theirs:5.1f} us")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TUNER_DB=folder, TUNER_ON_MISS="error")
        report("tvm")
        report("torch")
        if torch.cuda.is_available():
            report("cublaslt")
        for arguments in (("--help",), ("db", "best")):
            print(f"tuner {' '.join(arguments)}: {start_up_s(*arguments):.2f} s")


if __name__ == "__main__":
    main()
