"""Pipelines: stages of shared memory that copies fill while warps work on earlier ones."""

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.ptx import barriers, memory


@T.meta_class
class Pipeline:
    """A pipeline between one producer thread and the consumer warps of a cluster.

    Each stage has a `full` and an `empty` barrier. `stage` and `phase` are this thread's pipeline
    state. `lanes_read` says that consumers read stages themselves, and not only through wgmma.
    `more_producers` threads arrive at each full barrier besides the producer.
    """

    def __init__(
        self,
        pool: SMEMPool,
        stages: int,
        consumer_warps: int,
        cluster: int = 1,
        lanes_read: bool = False,
        more_producers: int = 0,
    ) -> None:
        self.stages, self.cluster, self.lanes_read = stages, cluster, lanes_read
        # A wgmma is a whole warpgroup's, so its four warps can divide the peers between them.
        self.sharing_warps = 1 if lanes_read or cluster == 1 else 4
        self.fills = 1 + more_producers
        self.releases = consumer_warps * cluster // self.sharing_warps
        self.full = pool.alloc((stages,), "uint64", align=8)
        self.empty = pool.alloc((stages,), "uint64", align=8)
        self.stage = T.local_scalar("int32")
        self.phase = T.local_scalar("int32")

    @T.inline
    def initialise(self, leader: Expr) -> None:
        """Called by every thread of the cluster; `leader` is true in one thread of each block."""
        if leader:
            for s in T.unroll(self.stages):
                barriers.init(self.full.ptr_to([s]), self.fills)
                barriers.init(self.empty.ptr_to([s]), self.releases)
            barriers.publish_inits()
        T.cuda.warp_sync()
        barriers.sync_blocks(self.cluster)
        self.stage = 0
        self.phase = 0

    @T.inline
    def advance(self) -> None:
        self.stage = self.stage + 1
        if self.stage == self.stages:
            self.stage = 0
            self.phase = self.phase ^ 1

    @T.inline
    def skip(self, stages: Expr) -> None:
        """Pass over stages that another consumer has used."""
        self.phase = self.phase ^ (T.truncdiv(self.stage + stages, self.stages) & 1)
        self.stage = T.truncmod(self.stage + stages, self.stages)

    def barrier(self) -> Expr:
        """The `full` barrier of the current stage, which its loads signal."""
        return self.full.ptr_to([self.stage])

    @T.inline
    def wait_empty(self) -> None:
        # On the first pass this waits for parity 1 of a fresh barrier, which returns at once.
        barriers.wait(self.empty.ptr_to([self.stage]), self.phase ^ 1)

    @T.inline
    def acquire(self, nbytes: int) -> None:
        """Producer: wait until the stage is free, and announce the bytes that will fill it."""
        self.wait_empty()
        barriers.expect_bytes(self.barrier(), nbytes)

    @T.inline
    def drain(self) -> None:
        """Producer: keep the block alive until its peers' last releases have landed in it."""
        if self.cluster > 1:
            for _ in range(self.stages):
                self.wait_empty()
                self.advance()

    @T.inline
    def wait_full(self) -> None:
        barriers.wait(self.barrier(), self.phase)

    @T.inline
    def release(self, stage: Expr, thread: Expr, skip: Expr = 0) -> None:
        """Consumer warp: tell the cluster's producers that it has done with a stage.

        A `skip` of 1 makes it do nothing, with no branch.
        """
        if self.lanes_read:
            T.cuda.warp_sync()
        own = T.meta_var(thread % 32 * self.sharing_warps + thread // 32 % self.sharing_warps)
        peer = T.meta_var(own + skip * self.cluster)
        if self.cluster == 1:
            T.ptx.mbarrier.arrive.shared.b64(self.empty.ptr_to([stage]), pred=peer == 0)
        else:
            if peer < self.cluster:
                remote = T.meta_var(memory.in_block(peer, self.empty.ptr_to([stage])))
                T.ptx.mbarrier.arrive.shared__cluster.b64(remote)

    def pop(self, thread: Expr) -> None:
        """Consumer warp: release the current stage, and go on to the next."""
        self.release(self.stage, thread)
        self.advance()


@T.meta_class
class WarpPipeline:
    """Each warp fills stages of its own and then reads them, so it needs no `empty` barriers."""

    def __init__(self, pool: SMEMPool, warps: int, stages: int, warp: Expr) -> None:
        self.stages, self.warp = stages, warp
        self.full = pool.alloc((warps, stages), "uint64", align=8)

    @T.inline
    def initialise(self, lane: Expr) -> None:
        """Called by every thread of the block."""
        if lane == 0:
            for s in T.unroll(self.stages):
                barriers.init(self.barrier(s), 1)
            barriers.publish_inits()
        T.cuda.cta_sync()

    def barrier(self, stage: Expr) -> Expr:
        return self.full.ptr_to([self.warp, stage])

    def wait_full(self, stage: Expr, iteration: Expr) -> None:
        barriers.wait(self.barrier(stage), T.truncdiv(iteration, self.stages) & 1)

    def release(self) -> None:
        """Every lane calls this before one refills the stage, or the copy may overtake a load."""
        memory.fence_async_proxy()
        T.evaluate(T.cuda.warp_sync())
