"""The threads that share a row, from a few lanes up to a cluster, and their reductions."""

from typing import Any

from tvm.script import tirx as T

from tuner.schedules.cuda.ptx import barriers, memory
from tuner.schedules.cuda.ptx.shuffles import warp_reduce


@T.meta_class
class BlockReduce:
    """`threads` of each of `cluster` blocks. All of a block's threads reduce, `times` at most.

    A team of fewer than `block_threads` shares its block with others, and has no cluster.
    """

    def __init__(
        self, pool: Any, threads: int, block_threads: int, cluster: int, times: int, dtype: str
    ) -> None:
        self.threads, self.cluster, self.warps = threads, cluster, threads // 32 * cluster
        self.partials = pool.alloc((times, 2, block_threads // 32 * cluster), dtype, align=16)

    @T.inline
    def start(self) -> None:
        """No block may write to a peer that has not started."""
        if self.cluster > 1:
            barriers.cluster_arrive()

    @T.inline
    def reduce(
        self, totals: Any, phase: int, combine: Any, identity: Any, thread: Any, rank: Any = 0
    ) -> None:
        """Replace up to two `totals` with the whole team's. `turn` counts the calls."""
        warp_reduce(totals, min(self.threads, 32), combine)
        if self.threads * self.cluster > 32:
            lane, warp = T.meta_var((thread % 32, thread // 32))
            self._publish(totals, phase, lane, rank * (self.threads // 32) + warp)
            first = T.meta_var(warp - warp % (self.threads // 32))
            for i in T.unroll(totals.shape[0]):
                totals[i] = identity
                for it in T.unroll(-(-self.warps // 32)):
                    own = T.meta_var(self.partials[phase, i, first + it * 32 + lane % self.warps])
                    totals[i] = combine(totals[i], own)
            warp_reduce(totals, min(self.warps, 32), combine)

    @T.inline
    def _publish(self, totals: Any, phase: int, lane: Any, at: Any) -> None:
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
