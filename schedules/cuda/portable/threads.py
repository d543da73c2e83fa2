"""A loop's steps, dealt out to a block's threads."""

from typing import Any

from tvm import s_tir


def spread(sch: s_tir.Schedule, loop: Any, threads: int) -> None:
    """Neighbouring threads take neighbouring steps."""
    step, thread = sch.split(loop, [None, threads])
    sch.reorder(thread, step)
    sch.bind(thread, "threadIdx.x")
