"""How a workload's rows and tiles fall on a device, as features for the cost model."""

from __future__ import annotations

from tuner.ops import Workload


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def extents(workload: Workload) -> tuple[int, int]:
    """Rows, and the elements in each. A vector is one row."""
    sizes = list(workload.shape.values())
    return (1, sizes[0]) if len(sizes) == 1 else (sizes[0], sizes[1])


def oversized(tile: int, smaller: int, size: int) -> bool:
    """Whether the next tile size down already covers the whole dimension."""
    return size <= smaller < tile


def slowest(*times: float) -> float:
    """A maximum that the runners-up still raise a little, as imperfect overlap does."""
    return float(sum(time**8 for time in times) ** 0.125)
