"""Barriers: named ones between some warps, mbarriers in shared memory, and the cluster's."""

from dataclasses import replace
from enum import IntEnum

from tvm.backend.cuda.ptx import TABLE, PTXNamespace, register_table
from tvm.ir import Expr
from tvm.script import tirx as T


class BarrierId(IntEnum):
    """The first id of each use's named barriers. A block has 16, and `cta_sync` takes id 0."""

    MAINLOOP_DONE = 1  # one id: no warp is still reading a stage
    DEQUANTIZED = 2  # one id: a stage has been dequantised
    ORDERED = 3  # one for each of up to three warpgroups
    EPILOGUE = 6  # one for each of up to three warpgroups
    PADDING_CLEARED = 9  # one for each of up to three warpgroups


def _shared_memory_fence() -> PTXNamespace:
    """Extend TVM's table, which has no fence for shared memory alone."""
    known = TABLE["fence"]
    order, scope = known.slots
    only = replace(scope, name="restrict", choices=("sync_restrict::shared::cta",))
    entry = replace(known, name="fence_shared", mnemonic="fence", slots=(order, only, scope))
    register_table({entry.name: entry})
    return PTXNamespace({entry.name: entry})


_RELEASE_SHARED = _shared_memory_fence()["fence.release.sync_restrict::shared::cta.cluster"]


def sync(first: BarrierId, threads: int, offset: Expr = 0) -> None:
    """Wait until so many threads have arrived at the barrier `first + offset`."""
    T.evaluate(T.ptx.bar.sync(T.cast(int(first) + offset, "uint32"), T.uint32(threads)))


def arrive(first: BarrierId, threads: int, offset: Expr = 0) -> None:
    """Count towards a `sync`, without waiting."""
    T.evaluate(T.ptx.bar.arrive(T.cast(int(first) + offset, "uint32"), T.uint32(threads)))


def init(mbarrier: Expr, arrivals: int) -> None:
    T.evaluate(T.ptx.mbarrier.init.shared.b64(mbarrier, T.uint32(arrivals)))


def publish_inits() -> None:
    """Make new mbarriers visible to TMA and to the cluster."""
    T.evaluate(T.ptx.fence.mbarrier_init.release.cluster())


def expect_bytes(mbarrier: Expr, nbytes: Expr) -> None:
    """Arrive, and hold the phase open until copies have delivered so many bytes."""
    T.evaluate(T.ptx.mbarrier.arrive.expect_tx.shared.b64(mbarrier, T.cast(nbytes, "uint32")))


@T.inline
def wait(mbarrier: Expr, phase: Expr) -> None:
    """Spin until the phase has ended. TVM's own wait lets the thread sleep, and wakes it later."""
    done: T.uint32 = 0
    while done == 0:
        T.ptx.mbarrier.try_wait.parity.shared.b64(done, mbarrier, T.cast(phase, "uint32"))


def cluster_arrive() -> None:
    T.evaluate(T.ptx.barrier.cluster.arrive.aligned())


def cluster_wait() -> None:
    T.evaluate(T.ptx.barrier.cluster.wait.aligned())


def sync_blocks(blocks: int) -> None:
    """Wait for every thread of a cluster, which then sees what each block has in shared memory.

    It orders no global or remote store, since that would take a fence across the whole GPU.
    """
    if blocks == 1:
        T.evaluate(T.cuda.cta_sync())
        return
    T.evaluate(_RELEASE_SHARED())
    T.evaluate(T.ptx.barrier.cluster.arrive.relaxed.aligned())
    cluster_wait()
