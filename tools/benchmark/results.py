"""A suite's results: a CSV file with a row for each workload."""

import csv
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from tuner.ops import Workload, get_operator
from tuner.ops.patterns import DENSE, PATTERNS
from tuner.ops.workload import format_pairs, format_shape
from tuner.reports.formats import Row

LATE = {"early_start": "false"}  # the knobs behind `late_us`
RACE_S = 0.2

# From the data sheets: bytes, and dense bf16 operations, in a microsecond.
_PEAKS = {"NVIDIA H100 80GB HBM3": (3.35e6, 989e6), "NVIDIA H200": (4.8e6, 989e6)}
_RATES = {"bf16": 1, "fp16": 1, "fp32": 67 / 989, "fp8": 2, "int8": 2, "fp4": 2}  # fp4 runs as int8


@dataclass(frozen=True)
class Result:
    shape: str
    device: str
    generated_us: float
    late_us: float  # the same config without programmatic dependent launch
    vendor_us: float
    vendor: str
    roofline: float  # the share of it that the generated kernel reaches; 0 on an unknown device
    scratch_bytes: int
    kernel: str

    @classmethod
    def of(cls, workload: Workload, row: Row) -> "Result":
        times = [row[name] for name in ("generated_us", "late_us", "vendor_us")]
        share = round(floor_us(workload, row["device"]) / row["generated_us"], 3)
        kernel = f"{row['template']} {format_pairs(row['config'])}"
        return cls(
            format_shape(workload.shape), row["device"], times[0], times[1], times[2],
            row["vendor"], share, row["scratch_bytes"], kernel,
        )  # fmt: skip

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(int, self.shape.split("x")))

    @property
    def speedup(self) -> float:
        return self.vendor_us / self.generated_us

    @property
    def late_speedup(self) -> float:
        return self.vendor_us / self.late_us


def floor_us(workload: Workload, device: str) -> float:
    """The time of the arithmetic or of the memory traffic at its peak rate, whichever is longer."""
    if device not in _PEAKS:
        return 0
    op, (bytes_per_us, flops_per_us) = get_operator(workload.op), _PEAKS[device]
    # Cosine top-k takes fp32 to the tensor cores, as three products of halves.
    split = (workload.op, workload.dtype) == ("cosine_topk", "fp32")
    arithmetic = op.flops(workload) / (flops_per_us * (1 / 3 if split else _RATES[workload.dtype]))
    if workload.sparsity != DENSE:  # twice the rate, over the lifted K
        k = workload.shape["k"]
        arithmetic *= PATTERNS[workload.sparsity].lifted_k(k, workload.dtype) / k / 2
    return max(arithmetic, op.traffic(workload) / bytes_per_us)


def read(path: Path) -> dict[str, Result]:
    """By shape; nothing if there is no file yet."""
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    try:
        typed = ([f.type(row[f.name]) for f in fields(Result)] for row in rows)  # type: ignore[operator]
        return {values[0]: Result(*values) for values in typed}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a table of results ({error}); move it away") from error


def write(path: Path, results: dict[str, Result]) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("w", newline="") as file:
        writer = csv.DictWriter(file, [f.name for f in fields(Result)], lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(asdict, sorted(results.values(), key=lambda result: result.sizes)))
    partial.replace(path)
