"""Host time per call of the public functions, and the command line's start-up.

    python -m tools.host_cost

It tunes a few small workloads into a temporary database. Their kernels take less time than a call
does, so on a GPU the clock sees only the host.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

import tuner
from tools.running import python_output, start_up_s

CALLS, ROUNDS = 200, 101


def per_call_us(calls: Sequence[Callable[[], object]]) -> list[float]:
    """Time calls in interleaved batches, each too short to fill the GPU's launch queue."""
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


def report_small_operators(size: int) -> None:
    """Time whole calls on one row, beside torch's."""
    os.environ["TUNER_BACKENDS"] = "tvm"
    (x, y), (weight, bias) = torch.randn(2, 1, size), torch.randn(2, size)
    functional, w = torch.nn.functional, torch.randn(8, size)
    calls: dict[str, tuple[tuple[object, ...], Callable[[], object]]] = {
        "add": ((x, y), partial(torch.add, x, y)),
        "axpy": ((0.5, x, y), partial(torch.add, y, x, alpha=0.5)),
        "dot": ((weight, bias), partial(torch.dot, weight, bias)),
        "silu": ((x,), partial(functional.silu, x)),
        "gelu": ((x,), partial(functional.gelu, x)),
        "softmax": ((x,), partial(torch.softmax, x, -1)),
        "rms_norm": ((x, weight), partial(torch.rms_norm, x, (size,), weight)),
        "layer_norm": ((x, weight, bias), partial(torch.layer_norm, x, (size,), weight, bias)),
        "gemm": ((x, w), partial(functional.linear, x, w)),
    }
    for name, (arguments, theirs) in calls.items():
        public = partial(getattr(tuner, name), *arguments)
        with tuner.autotune(trials=12):
            public()
        ours_us, theirs_us = per_call_us([public, theirs])
        print(f"{name:10} {size:5}  ours {ours_us:5.2f} us  torch {theirs_us:5.2f} us")


def report_alternation() -> None:
    """Time our kernel and torch's in turn, where two thread pools would fight for the cores."""
    x, ours, theirs = torch.randn(3, 1 << 18)
    with tuner.autotune(trials=8):
        tuner.gelu(x)
    first, second = partial(tuner.gelu, x, out=ours), partial(torch.exp, x, out=theirs)
    alone, other, both = per_call_us([first, second, lambda: (first(), second())])
    print(f"tuner.gelu {alone:.0f} us and torch.exp {other:.0f} us; in turn {both:.0f} us")


def first_call_s(folder: str) -> float:
    """Time the first call from a bundle, in a fresh process that has imported torch."""
    device, size = ("cuda", 256) if torch.cuda.is_available() else ("cpu", 8)
    code = (
        f"import time, torch; x = torch.ones({size}, {size}, device={device!r}).bfloat16();"
        "x.sum().item(); start = time.perf_counter(); import tuner; tuner.gemm(x, x).sum().item();"
        "print(time.perf_counter() - start)"
    )
    python_output("-m", "tuner", "bundle", folder)
    served = {"TUNER_DB": folder, "TUNER_BACKENDS": "tvm"}
    return statistics.median(float(python_output("-c", code, **served)) for _ in range(5))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TUNER_DB=folder, TUNER_ON_MISS="error")
        report("tvm")
        report("torch")
        if torch.cuda.is_available():
            report("cublaslt")
        report_small_operators(64)
        report_small_operators(4096)
        report_alternation()
        print(f"the first call from a bundle: {first_call_s(f'{folder}/bundle'):.2f} s")
        for arguments in (("--help",), ("db", "best")):
            print(f"tuner {' '.join(arguments)}: {start_up_s(*arguments):.2f} s")


if __name__ == "__main__":
    main()
