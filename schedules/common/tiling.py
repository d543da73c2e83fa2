"""Tiling arithmetic that the spaces' pruning rules and estimates share."""

from tuner.ops import Workload


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def extents(workload: Workload) -> tuple[int, int]:
    """Return the number of rows and their width. A vector is one row."""
    sizes = list(workload.shape.values())
    return (1, sizes[0]) if len(sizes) == 1 else (sizes[0], sizes[1])


def oversized(tile: int, smaller: int, size: int) -> bool:
    """Whether the next tile size down already covers the whole dimension."""
    return size <= smaller < tile


def half_padding(tile: int, size: int, least: int) -> bool:
    """Whether half of the tile would cover the dimension. No tile is smaller than `least`."""
    return oversized(tile, max(tile // 2, least), size)


def slowest(*times: float) -> float:
    """A smooth maximum: the lesser times still add a little, since overlap is imperfect."""
    return float(sum(time**8 for time in times) ** 0.125)
