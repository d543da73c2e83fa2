"""The Hopper GEMM for few rows: each block of a cluster sums w @ x.T over its own part of K.

The blocks then add up their parts from each other's shared memory, always in the same order, so
the result has the same bits at every call and no scratch is needed.
"""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload, get_operator
from tuner.ops.dtypes import DTYPES
from tuner.ops.gemm import has_bias
from tuner.schedules.hopper import launch, tma, wgmma
from tuner.schedules.hopper.base import TILE_K, TMA_ALIGNMENT
from tuner.schedules.hopper.mainloop import Stages
from tuner.schedules.hopper.narrow_gemm import ROW_PADDING, NarrowGemmConfig
from tuner.schedules.hopper.ring import Ring


def trace(config: NarrowGemmConfig, workload: Workload) -> tirx.PrimFunc:
    """`main(x, w, [bias], y)`, with M, N, K and the row strides of x and w as run-time values."""
    dtype, biased = DTYPES[workload.dtype].long_name, has_bias(workload)
    tile_m, tile_n, split = config.tile_m, config.tile_n, config.split_k
    warps = tile_n // 16  # that multiply; the producer's comes after them
    threads, vectors = warps * 32, tile_m * tile_n // 4

    m, n, k, x_stride, w_stride = (tirx.Var(name, "int32") for name in ("m", "n", "k", "xs", "ws"))
    rows, columns = T.truncdiv(m - 1, tile_m) + 1, T.truncdiv(n - 1, tile_n) + 1
    all_steps = T.truncdiv(k + TILE_K - 1, TILE_K)

    @T.inline
    def sync_cluster() -> None:
        if split > 1:
            T.ptx.barrier.cluster.arrive.aligned()
            T.ptx.barrier.cluster.wait.aligned()
        else:
            T.cuda.cta_sync()

    @T.inline
    def reduce_and_store(partial: Any, bias: Any, y: Any, at: Any, row: Any, column: Any) -> None:
        """Vector `at` of the tile: four columns of one row."""
        i, j = T.meta_var((at // (tile_n // 4), at % (tile_n // 4) * 4))
        if at < vectors and row + i < m and column + j < n:
            parts = T.alloc_local((split, 4), "float32")
            packed = T.alloc_local((2,), "uint32")
            remote = T.local_scalar("uint32")
            local: T.let = T.cuda.cvta_generic_to_shared(partial.ptr_to([i, j]))
            if biased:  # in PTX, or the compiler may move the load above the wait for its writer
                T.ptx["ld.global.v2.b32"](packed[0], packed[1], bias.ptr_to([column + j]))
            for rank in T.unroll(split):
                four = T.meta_var([parts[rank, c] for c in range(4)])
                if split > 1:
                    T.ptx.mapa.shared__cluster.u32(remote, local, T.cast(rank, "uint32"))
                    T.ptx.ld.shared__cluster.v4.f32(*four, remote)
                else:
                    T.ptx.ld.shared.v4.f32(*four, local)
            for c in T.unroll(4):
                for rank in T.unroll(1, split):
                    parts[0, c] += parts[rank, c]
                if biased:
                    parts[0, c] += wgmma.half_of(packed[c // 2], c % 2, dtype)
            for c in T.unroll(2):
                wgmma.round_pair(packed[c], parts[0, 2 * c], parts[0, 2 * c + 1], dtype)
            offset = T.meta_var(T.cast(row + i, "int64") * n + column + j)
            T.ptx["st.global.v2.b32"](y.ptr_to([0, offset]), packed[0], packed[1])

    @T.prim_func
    def main(x_: T.handle, w_: T.handle, bias_: T.handle, y_: T.handle) -> None:
        x = T.match_buffer(x_, (m, k), dtype, strides=(x_stride, 1), align=TMA_ALIGNMENT)
        w = T.match_buffer(w_, (n, k), dtype, strides=(w_stride, 1), align=TMA_ALIGNMENT)
        bias = T.match_buffer(bias_, (n,), dtype, align=TMA_ALIGNMENT)
        y = T.match_buffer(y_, (m, n), dtype, align=TMA_ALIGNMENT)
        x_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        w_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        tma.encode(x_map, x, x_stride, tile_m, TILE_K)
        tma.encode(w_map, w, w_stride, tile_n, TILE_K)

        T.device_entry()
        block = T.cta_id([rows * columns * split])
        if split > 1:
            T.cta_id_in_cluster([split])
        warp = T.warp_id([warps + 1])
        lane = T.lane_id([32])
        pool = T.SMEMPool()
        partial = pool.alloc((tile_m, tile_n + ROW_PADDING), "float32", align=16)
        pool.move_base_to(0)
        stages = Stages(pool, config.stages, tile_n, tile_m, dtype)
        ring = Ring(pool, config.stages, warps, cluster=1)
        pool.commit()

        rank: T.let = block % split
        row: T.int32 = T.truncmod(block // split, rows) * tile_m
        column: T.int32 = T.truncdiv(block // split, rows) * tile_n
        first: T.int32 = all_steps * rank // split
        steps: T.int32 = all_steps * (rank + 1) // split - first

        if warp == warps and lane == 0:
            tma.prefetch_descriptor(x_map)
            if config.early_start:
                for step in T.serial(T.min(steps, config.stages), unroll=False):
                    tma.prefetch(w_map, column, (first + step) * TILE_K)
            else:
                tma.prefetch_descriptor(w_map)
        ring.initialise(warp == 0 and lane == 0)
        if config.early_start:
            launch.wait_for_previous()

        if warp == warps:
            if T.cuda.elect_sync():
                for step in T.serial(steps, unroll=False):
                    ring.acquire(config.stage_bytes)
                    at = T.meta_var((first + step) * TILE_K)
                    tma.load(stages.a.ptr_to([ring.stage, 0, 0]), w_map, column, at, ring.barrier())
                    tma.load(stages.b.ptr_to([ring.stage, 0, 0]), x_map, row, at, ring.barrier())
                    ring.advance()
            T.cuda.warp_sync()
        else:
            sums = T.alloc_local((1, tile_m // 2), "float32")
            stages.start(warp // 4 * wgmma.ROWS)
            stages.multiply(ring, sums, steps, lane)
            T.ptx.bar.sync(T.uint32(1), T.uint32(threads))  # no warp is still reading a stage
            for s in T.unroll(tile_m // 2):
                i, j = T.meta_var(wgmma.position(s, lane))
                partial[j, warp * 16 + i] = sums[0, s]

        sync_cluster()
        if warp < warps:
            for turn in T.unroll(-(-vectors // (threads * split))):
                vector = T.meta_var((turn * warps + warp) * split * 32 + rank * 32 + lane)
                reduce_and_store(partial, bias, y, vector, row, column)
        if split > 1:
            sync_cluster()  # a block's shared memory goes when it exits

    kernel = get_operator(workload.op).signed(main, workload)
    return launch.starting_early(kernel) if config.early_start else kernel
