"""What the cost models see of a candidate. All of it carries across shapes, types and devices."""

import math
import zlib
from functools import cache

from tuner.candidates import Candidate
from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.weights.sparse.patterns import DENSE, PATTERNS
from tuner.schedules.device import Device


def _number(text: str) -> float:
    """Turn text into an arbitrary number that is the same in every process."""
    return float(zlib.crc32(text.encode()) % 2**16)


@cache
def of_knobs(candidate: Candidate) -> dict[str, float]:
    return {"template": _number(candidate.template.name), **candidate.config.features()}


def derived(
    candidate: Candidate, workload: Workload, device: Device
) -> tuple[dict[str, float], float]:
    """Return the template's hardware quantities, and the log of its analytical estimate."""
    features = dict(candidate.template.features(candidate.config, workload, device))
    return features, math.log(features.pop("estimate_us", 1.0))


def of_workload(workload: Workload, device: Device) -> dict[str, float]:
    op, sparse = get_operator(workload.op), workload.sparsity != DENSE
    flops, traffic = op.flops(workload), op.traffic(workload)
    options = {
        f"option {name}": _number(value) if isinstance(value, str) else float(value)
        for name, value in op.all_options(workload).items()
    }
    return {
        **{f"size {name}": math.log2(size) for name, size in workload.sizes},
        **options,
        "work": math.log2(flops / device.units),
        "work for a byte": math.log2(flops / traffic),
        "bits": DTYPES[workload.dtype].bits,
        "type": _number(workload.dtype),
        "lifting": PATTERNS[workload.sparsity].lifted_k(1 << 16, "int8") if sparse else 0,
        "units": device.units,
        "device": _number(f"{device.name} {device.arch}"),
    }
