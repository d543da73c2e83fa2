"""The ring of shared-memory stages between a producer thread and the consumer warps."""

from typing import Any

from tvm.script import tirx as T

from tuner.schedules.cuda.sm90.gemm.base import MainloopTraits

_SCALE_ARRIVALS = 32  # the lanes that copy a stage's block scales
_TURNS = 4  # the first of two named barriers


@T.inline
def wait(barrier: Any, phase: Any) -> None:
    """TVM's own wait lets the thread sleep, which wakes it later."""
    done: T.uint32 = 0
    while done == 0:
        T.ptx.mbarrier.try_wait.parity.shared.b64(done, barrier, T.cast(phase, "uint32"))


@T.meta_class
class Pipeline:
    """A `full` and an `empty` barrier for each stage, and this thread's position among them."""

    def __init__(
        self, pool: Any, stages: int, traits: MainloopTraits, consumer_warps: int, cluster: int = 1
    ) -> None:
        self.stages, self.cluster = stages, cluster
        self.lanes_read = traits.blocked or traits.dequantizes  # a stage, and not only wgmma
        # A wgmma is a whole warpgroup's, so its four warps can divide the peers between them.
        self.team = 1 if self.lanes_read or cluster == 1 else 4
        self.fills = 1 + _SCALE_ARRIVALS * traits.blocked
        self.releases = consumer_warps * cluster // self.team
        self.full = pool.alloc((stages,), "uint64", align=8)
        self.empty = pool.alloc((stages,), "uint64", align=8)
        self.stage = T.local_scalar("int32")
        self.phase = T.local_scalar("int32")

    @T.inline
    def initialise(self, leader: Any) -> None:
        """Called by every thread of the cluster; `leader` is true in one thread of each block."""
        if leader:
            for s in T.unroll(self.stages):
                T.ptx.mbarrier.init.shared.b64(self.full.ptr_to([s]), T.uint32(self.fills))
                T.ptx.mbarrier.init.shared.b64(self.empty.ptr_to([s]), T.uint32(self.releases))
            T.ptx.fence.mbarrier_init.release.cluster()
        if self.cluster > 1:
            T.cuda.cluster_sync()
        else:
            T.cuda.cta_sync()
        self.stage = 0
        self.phase = 0

    @T.inline
    def advance(self) -> None:
        self.stage = self.stage + 1
        if self.stage == self.stages:
            self.stage = 0
            self.phase = self.phase ^ 1

    @T.inline
    def skip(self, stages: Any) -> None:
        """Pass over stages that another consumer has used."""
        self.phase = self.phase ^ (T.truncdiv(self.stage + stages, self.stages) & 1)
        self.stage = T.truncmod(self.stage + stages, self.stages)

    def barrier(self) -> Any:
        """The barrier that this stage's loads complete on."""
        return self.full.ptr_to([self.stage])

    @T.inline
    def wait_empty(self) -> None:
        # On the first lap this waits for parity 1 of a fresh barrier, which returns at once.
        wait(self.empty.ptr_to([self.stage]), self.phase ^ 1)

    @T.inline
    def acquire(self, nbytes: int) -> None:
        """Producer: wait until the stage is free, and announce the bytes that will fill it."""
        self.wait_empty()
        T.ptx.mbarrier.arrive.expect_tx.shared.b64(self.barrier(), T.uint32(nbytes))

    @T.inline
    def drain(self) -> None:
        """Producer: keep the block alive until its peers' last releases have landed in it."""
        if self.cluster > 1:
            for _ in range(self.stages):
                self.wait_empty()
                self.advance()

    @T.inline
    def wait_full(self) -> None:
        wait(self.barrier(), self.phase)

    @T.inline
    def release(self, stage: Any, thread: Any) -> None:
        """Consumer warp: tell the cluster's producers that it has done with a stage."""
        if self.lanes_read:
            T.cuda.warp_sync()
        peer = T.meta_var(thread % 32 * self.team + thread // 32 % self.team)
        if self.cluster == 1:
            T.ptx.mbarrier.arrive.shared.b64(self.empty.ptr_to([stage]), pred=peer == 0)
        else:
            if peer < self.cluster:
                remote = T.local_scalar("uint32")
                local: T.let = T.cuda.cvta_generic_to_shared(self.empty.ptr_to([stage]))
                T.ptx.mapa.shared__cluster.u32(remote, local, T.cast(peer, "uint32"))
                T.ptx.mbarrier.arrive.shared__cluster.b64(remote)


class OrderedBarrier:
    """Makes two warpgroups start their batches in turn, if it is `needed`.

    Left alone they fall into step, and then both add up their sums while neither multiplies.
    """

    def __init__(self, needed: bool) -> None:
        self.needed = needed

    @T.inline
    def start(self, second: Any) -> None:
        if self.needed:
            if second:
                T.ptx.bar.arrive(T.uint32(_TURNS), T.uint32(256))

    @T.inline
    def take(self, thread: Any) -> None:
        if self.needed:
            T.ptx.bar.sync(T.cast(_TURNS + thread // 128, "uint32"), T.uint32(256))

    @T.inline
    def give(self, thread: Any) -> None:
        if self.needed:
            T.ptx.bar.arrive(T.cast(_TURNS + 1 - thread // 128, "uint32"), T.uint32(256))
