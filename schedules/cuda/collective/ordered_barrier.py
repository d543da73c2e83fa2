"""An ordered barrier makes warpgroups take the tensor cores in turn, which is called ping-pong.

Left alone they fall into step, and then all do their other work while none multiplies.
"""

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.ptx import barriers
from tuner.schedules.cuda.ptx.barriers import BarrierId

_THREADS = 256  # of the warpgroup that waits, and of the one before it


class OrderedBarrier:
    """`thread` is the index among all consumers. Unless `is_needed`, the methods emit nothing."""

    def __init__(self, warpgroups: int, is_needed: bool = True) -> None:
        self.warpgroups, self.is_needed = warpgroups, is_needed

    def start(self, is_last: Expr) -> None:
        """The last warpgroup gives the first its turn."""
        if self.is_needed:
            with T.If(is_last), T.Then():
                barriers.arrive(BarrierId.ORDERED, _THREADS)

    def wait(self, thread: Expr) -> None:
        """Wait for this warpgroup's turn."""
        if self.is_needed:
            barriers.sync(BarrierId.ORDERED, _THREADS, thread // 128)

    def arrive(self, thread: Expr) -> None:
        """Give the next warpgroup its turn."""
        if self.is_needed:
            barriers.arrive(BarrierId.ORDERED, _THREADS, (thread // 128 + 1) % self.warpgroups)
