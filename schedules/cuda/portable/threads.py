"""Two ways to bind a loop to threads."""

from tvm import s_tir
from tvm.s_tir.schedule import LoopRV


def spread(sch: s_tir.Schedule, loop: LoopRV, threads: int) -> None:
    """Share a loop among a block's threads, with neighbouring threads at neighbouring steps."""
    step, thread = sch.split(loop, [None, threads])
    sch.reorder(thread, step)
    sch.bind(thread, "threadIdx.x")


def thread_each(sch: s_tir.Schedule, loop: LoopRV, threads: int) -> None:
    """Give each step of a loop a thread of its own, in blocks of `threads`."""
    block, thread = sch.split(loop, [None, threads])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
