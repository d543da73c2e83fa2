"""The least time that a workload could take on a device, and what sets it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from tuner.ops import Workload, get_operator
from tuner.ops.moe.op import Experts
from tuner.ops.moe.options import ExpertsSpec
from tuner.ops.quant_gemv.op import QuantOperator
from tuner.ops.weights.sparse.patterns import DENSE, PATTERNS
from tuner.schedules.arch import ARCHS, PeakRates
from tuner.schedules.cpu.gemm.panel.space import native_dtypes
from tuner.schedules.device import Device
from tuner.schedules.toolchain.checks import check_tvm
from tuner.schedules.toolchain.errors import ToolchainError
from tuner.stored import local_device

# A one-block kernel replays in 1.1 us, and a call on a CPU takes about 2. Work that is shorter than
# that is never what a kernel waits for.
LATENCY_US = 2.0
_STREAM_BYTES, _SAMPLES = 256 << 20, 5


@dataclass(frozen=True)
class Peaks:
    """Holds rates per microsecond. A type with no rate of its own is computed as `widened`."""

    bytes: float
    operations: Mapping[str, float]
    widened: str
    source: str


def _peaks(card: PeakRates, has_fp8: bool, source: str = "its data sheet") -> Peaks:
    """8-bit types run at twice the 16-bit rate; fp4 runs as int8."""
    doubled = ("int8", "fp4", "fp8") if has_fp8 else ("int8",)
    tensor = card.tensor_teraflops * 1e6
    rates = {"fp32": card.fp32_teraflops * 1e6, "tf32": tensor / 2, "bf16": tensor}
    rates |= dict.fromkeys(doubled, 2 * tensor)
    return Peaks(card.terabytes * 1e6, rates, "bf16", source)


DATA_SHEETS = {
    name: _peaks(card, "fp8" in arch.features)
    for arch in ARCHS.values()
    for name, card in arch.cards.items()
}


@dataclass(frozen=True)
class Roofline:
    memory_us: float
    compute_us: float

    @classmethod
    def of(cls, workload: Workload, peaks: Peaks) -> Roofline:
        op, rates = get_operator(workload.op), peaks.operations
        options, on_gpu = op.all_options(workload), "tf32" in rates
        dtype = "tf32" if options.get("allow_tf32") and on_gpu else workload.dtype
        if isinstance(op, QuantOperator):  # it multiplies integers
            dtype = "int8"
        if on_gpu and isinstance(op, Experts):  # a kernel may quantise x to the weights' type
            dtype = ExpertsSpec.of(workload).w_dtype
        rate = rates.get(dtype, rates[peaks.widened])
        if on_gpu and (workload.op, dtype) == ("cosine_topk", "fp32"):  # three products of halves
            rate = rates["bf16"] / 3
        if on_gpu and workload.sparsity != DENSE:  # twice the rate, over the lifted K
            k = workload.sizes[-1][1]
            rate *= 2 * k / PATTERNS[workload.sparsity].lifted_k(k, workload.dtype)
        return cls(op.traffic(workload) / peaks.bytes, op.flops(workload) / rate)

    @property
    def floor_us(self) -> float:
        return max(self.memory_us, self.compute_us)

    @property
    def bound(self) -> str:
        if self.floor_us < LATENCY_US:
            return "latency"
        return "memory" if self.memory_us >= self.compute_us else "compute"


@cache
def peaks_of(device: Device) -> Peaks | None:
    """Take a device's peak rates from its data sheet, or else measure them if it is here."""
    if device.name in DATA_SHEETS:
        return DATA_SHEETS[device.name]
    if (local := local_device(device.to_json())) is None:
        return None
    try:
        return _measure_gpu(local[1]) if device.target == "cuda" else _measure_cpu(local[0])
    except ToolchainError:
        return None


def _measure_cpu(device: Device) -> Peaks:
    check_tvm()
    import torch

    from tuner.schedules.cpu import peaks
    from tuner.schedules.toolchain.linker import c_compiler

    c_compiler()
    threads, data = torch.get_num_threads(), torch.ones(_STREAM_BYTES, dtype=torch.uint8)
    torch.set_num_threads(device.units)
    try:
        loops = {dtype: peaks.arithmetic(device, dtype) for dtype in native_dtypes(device)}
        rates = {dtype: count / _best_us(loop) for dtype, (loop, count) in loops.items()}
        rates["bf16"] = max(rates.get("bf16", 0), rates["fp32"])  # it may be widened instead
        rates.setdefault("int8", 2 * rates["fp32"])  # four products a lane, in two instructions
        read = peaks.reading(device)
        bandwidth = _STREAM_BYTES / _best_us(lambda: read(data))
        return Peaks(bandwidth, rates, "fp32", "this CPU, as just measured")
    finally:
        torch.set_num_threads(threads)


def _measure_gpu(index: int) -> Peaks:
    import torch

    def timed(work: Callable[[], object]) -> float:
        def finished() -> None:
            work()
            torch.cuda.synchronize(index)

        return _best_us(finished)

    data = torch.ones(_STREAM_BYTES, device=f"cuda:{index}")
    side = 8192
    wide = data[: side * side].view(side, side)
    half = wide.bfloat16()
    tensor, fp32 = (2 * side**3 / timed(lambda x=x: x @ x) / 1e6 for x in (half, wide))  # type: ignore[misc]
    terabytes = 2 * data.nbytes / timed(data.neg_) / 1e6
    card = PeakRates(terabytes=terabytes, tensor_teraflops=tensor, fp32_teraflops=fp32)
    return _peaks(card, True, "torch's kernels, as just measured")


def _best_us(work: Callable[[], object]) -> float:
    samples = []
    for _ in range(_SAMPLES):
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return min(samples) * 1e6
