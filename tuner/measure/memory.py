"""How much memory measuring a workload takes, and how much there is."""

import contextlib
import math
import re
from pathlib import Path

from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.device import Device

GRAPH_US = 300  # a replay's own cost, a few microseconds, must vanish beside its kernels'
_MAX_COPIES = 256
_MOST_COPIED_BYTES = 1 << 33  # it matters to experts, of whose weights a call reads only a few


def floor_us(workload: Workload) -> float:
    """The time of the fastest conceivable GPU kernel."""
    op = get_operator(workload.op)
    return max(op.flops(workload) / 1e9, op.traffic(workload) / 4e6, 2)


def weight_copies(workload: Workload, device: Device) -> int:
    """Copies of the weights that timing goes through, so that none is found in the cache.

    On a GPU each call of a graph has its own: L2 keeps a part of any cycle that is marked to be
    evicted first, however long the cycle is.
    """
    inputs = get_operator(workload.op).inputs(workload)
    weights = sum(t.nbytes for t in inputs if t.weight and not t.within)
    if device.target == "cuda":
        most = min(max(_MOST_COPIED_BYTES // max(weights, 1), 1), _MAX_COPIES)
        return min(math.ceil(GRAPH_US / floor_us(workload)), most)
    return min(-(-3 * device.cache_bytes // weights), _MAX_COPIES) if weights else 1


def bytes_needed(workload: Workload, device: Device) -> int:
    """The operands, their float64 forms for the reference, and the copies of the weights."""
    op = get_operator(workload.op)
    copies = weight_copies(workload, device)
    return sum(
        t.nbytes * (copies if t.weight else 1) + 8 * t.numel * DTYPES[t.dtype].per_element
        for t in (*op.inputs(workload), *op.outputs(workload))
    )


def host_bytes_free() -> int:
    """What Linux could give this process, within its container's limit."""
    available = re.findall(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    free = int(available[0]) * 1024
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()))
    return free


def format_bytes(count: int) -> str:
    return f"{count:,} bytes ({count / 2**30:,.1f} GiB)"
