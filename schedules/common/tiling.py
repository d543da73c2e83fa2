"""How a workload's rows and tiles fall on a device, as features for the cost model."""

from __future__ import annotations

from tuner.ops import Workload
from tuner.ops.gemm.options import mnk


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def extents(workload: Workload) -> tuple[int, int]:
    """Rows, and the elements in each. A vector is one row."""
    sizes = list(workload.shape.values())
    return (1, sizes[0]) if len(sizes) == 1 else (sizes[0], sizes[1])


def oversized(tile: int, smaller: int, size: int) -> bool:
    """Whether the next tile size down already covers the whole dimension."""
    return size <= smaller < tile


def tile_features(workload: Workload, tile_m: int, tile_n: int, slots: int) -> dict[str, float]:
    """Features of tiles that run `slots` at a time."""
    m, n, _ = mnk(workload)
    tiles = ceil_div(m, tile_m) * ceil_div(n, tile_n)
    waves = ceil_div(tiles, slots)
    return {
        "waves": waves,
        "wave_fill": tiles / (waves * slots),
        "tile_waste": 1 - m * n / (tiles * tile_m * tile_n),
        "intensity": tile_m * tile_n / (tile_m + tile_n),  # multiply-adds per element loaded
    }


def slowest(*times: float) -> float:
    """A maximum that the runners-up still raise a little, as imperfect overlap does."""
    return float(sum(time**8 for time in times) ** 0.125)
