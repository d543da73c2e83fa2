"""Block reduce: an all-reduce over the threads that share a row, from a few lanes to a cluster."""

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.ptx import barriers, memory
from tuner.schedules.cuda.ptx.shuffles import Combine, warp_reduce

_PER_LANE = 4  # warps' parts that a lane reads in one load, which is quicker than shuffles


@T.meta_class
class BlockReduce:
    """Reduces over `threads` in each of `cluster` blocks, at most `times` in a kernel.

    All of a block's threads must take part. With fewer `threads` than `block_threads`, a block
    holds several independent groups and there is no cluster.
    """

    def __init__(
        self, pool: SMEMPool, threads: int, block_threads: int, cluster: int, times: int, dtype: str
    ) -> None:
        self.threads, self.cluster, self.warps = threads, cluster, threads // 32 * cluster
        self.partials = pool.alloc((times, 2, block_threads // 32 * cluster), dtype, align=16)

    @T.inline
    def start(self) -> None:
        """Announce that this block has started, since no peer may write to it before then."""
        if self.cluster > 1:
            barriers.cluster_arrive()

    @T.inline
    def reduce(
        self, totals: Buffer, phase: int, combine: Combine, thread: Expr, rank: Expr = 0
    ) -> None:
        """Replace up to two `totals` with the whole group's. `phase` numbers the calls from 0."""
        warp_reduce(totals, min(self.threads, 32), combine)
        if self.threads * self.cluster > 32:
            lane, warp = T.meta_var((thread % 32, thread // 32))
            self._publish(totals, phase, lane, rank * (self.threads // 32) + warp)
            first = T.meta_var(warp - warp % (self.threads // 32))
            count = T.meta_var(max(min(self.warps, _PER_LANE), self.warps // 32))
            start = T.meta_var(first + lane % (self.warps // count) * count)
            for i in T.unroll(totals.shape[0]):
                totals[i] = self.partials[phase, i, start]
                for at in T.unroll(1, count):
                    totals[i] = combine(totals[i], self.partials[phase, i, start + at])
            warp_reduce(totals, self.warps // count, combine)

    @T.inline
    def _publish(self, totals: Buffer, phase: int, lane: Expr, at: Expr) -> None:
        if self.cluster == 1:
            if lane == 0:
                for i in T.unroll(totals.shape[0]):
                    self.partials[phase, i, at] = totals[i]
            T.cuda.cta_sync()
        else:
            if phase == 0:
                barriers.cluster_wait()
            if lane < self.cluster:
                for i in T.unroll(totals.shape[0]):
                    own = T.meta_var(self.partials.ptr_to([phase, i, at]))
                    T.ptx.st.shared__cluster.b32(memory.in_block(lane, own), totals[i])
            T.cuda.warp_sync()
            barriers.cluster_arrive()
            barriers.cluster_wait()
