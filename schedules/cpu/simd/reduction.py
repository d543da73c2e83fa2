"""A reduction along a row, in vector registers."""

from typing import Any

from tvm import s_tir

from tuner.schedules.common import edges


def vectorise_reduction(sch: s_tir.Schedule, block: Any, span: int, parts: int) -> None:
    """Each lane of each thread's part gets its own total, and those are combined last."""
    part, step, lane = sch.split(sch.get_loops(block)[0], [parts, None, span])
    sch.reorder(step, part, lane)
    partial = sch.rfactor(sch.fuse(part, lane), 0)
    step, both = sch.get_loops(partial)
    part, lane = sch.split(both, [parts, span])
    sch.reorder(part, step, lane)
    if parts > 1:
        # Otherwise the threads would keep their running totals side by side in memory.
        sch.reverse_compute_at(sch.cache_write(partial, 0, "local"), part)
        sch.parallel(part)
    sch.vectorize(lane)
    sch.decompose_reduction(partial, step)
    edges.mark(sch, lane)
