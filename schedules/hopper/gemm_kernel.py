"""The Hopper GEMM: a producer thread streams tiles through a ring to wgmma warpgroups."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.dtypes import DTYPES
from tuner.ops.gemm import has_bias
from tuner.schedules.hopper import tma, wgmma
from tuner.schedules.hopper.epilogue import WARP_ROWS, Bias, Writer
from tuner.schedules.hopper.gemm import TILE_K, TMA_ALIGNMENT, HopperGemmConfig
from tuner.schedules.hopper.ring import Ring
from tuner.schedules.hopper.scheduler import TileScheduler


def trace(config: HopperGemmConfig, workload: Workload, sms: int) -> tirx.PrimFunc:
    """`main(x, w, [bias], y)`, with M, N, K and the row strides of x and w as run-time values."""
    dtype, biased = DTYPES[workload.dtype].long_name, has_bias(workload)
    tile_m, tile_n, cluster = config.tile_m, config.tile_n, config.cluster
    cluster_m, cluster_n = config.cluster_m, config.cluster_n
    warps = 4 * config.consumers
    slabs = tile_m // wgmma.ROWS // config.consumers  # instructions down one consumer's rows
    x_rows, w_rows = tile_m // cluster_n, tile_n // cluster_m  # what one block loads for all

    m, n, k, x_stride, w_stride = (tirx.Var(name, "int32") for name in ("m", "n", "k", "xs", "ws"))
    grid = TileScheduler(m, n, tile_m, tile_n, cluster_m, cluster_n, config.group, sms)
    steps = T.truncdiv(k + TILE_K - 1, TILE_K)

    @T.inline
    def produce(ring: Any, x_tiles: Any, w_tiles: Any, x_map: Any, w_map: Any, block: Any) -> None:
        rank = T.meta_var(block % cluster)
        x_row = T.meta_var(rank // cluster_m * x_rows)
        w_row = T.meta_var(rank % cluster_m * w_rows)
        for tile in T.serial(block // cluster, grid.tiles, step=grid.workers):
            row: T.int32 = grid.origin(tile, rank)[0]
            column: T.int32 = grid.origin(tile, rank)[1]
            for step in T.serial(steps, unroll=False):
                ring.acquire(config.stage_bytes)
                tma.load(x_tiles.ptr_to([ring.stage, x_row, 0]), x_map, row + x_row, step * TILE_K,
                         ring.barrier(), cluster_n, grid.same_rows(rank))  # fmt: skip
                tma.load(w_tiles.ptr_to([ring.stage, w_row, 0]), w_map, column + w_row,
                         step * TILE_K, ring.barrier(), cluster_m,
                         grid.same_columns(rank))  # fmt: skip
                ring.advance()
        ring.drain()

    @T.inline
    def accumulate(ring: Any, sums: Any, x_tile: Any, w_tile: Any, lane: Any) -> None:
        previous: T.int32 = 0
        for step in T.serial(steps, unroll=False):
            ring.wait_full()
            wgmma.begin()
            for part in T.unroll(TILE_K // wgmma.STEP_K):
                for slab in T.unroll(slabs):
                    x_at = T.meta_var((ring.stage * tile_m + slab * wgmma.ROWS) * TILE_K)
                    w_at = T.meta_var(ring.stage * tile_n * TILE_K)
                    a = T.meta_var(wgmma.advanced(x_tile, x_at + part * wgmma.STEP_K))
                    b = T.meta_var(wgmma.advanced(w_tile, w_at + part * wgmma.STEP_K))
                    wgmma.multiply(sums, slab, a, b, tile_n, dtype, step + part > 0)
            wgmma.commit()
            wgmma.wait(1)  # this stage's batch stays in flight while the last one's is released
            if step > 0:
                ring.release(previous, lane)
            previous = ring.stage
            ring.advance()
        wgmma.wait(0)
        ring.release(previous, lane)

    @T.prim_func
    def main(x_: T.handle, w_: T.handle, bias_: T.handle, y_: T.handle) -> None:
        x = T.match_buffer(x_, (m, k), dtype, strides=(x_stride, 1), align=TMA_ALIGNMENT)
        w = T.match_buffer(w_, (n, k), dtype, strides=(w_stride, 1), align=TMA_ALIGNMENT)
        bias_vector = T.match_buffer(bias_, (n,), dtype, align=TMA_ALIGNMENT)
        y = T.match_buffer(y_, (m, n), dtype, align=TMA_ALIGNMENT)
        x_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        w_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        y_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        tma.encode(x_map, x, x_stride, x_rows, TILE_K)
        tma.encode(w_map, w, w_stride, w_rows, TILE_K)
        tma.encode(y_map, y, n, WARP_ROWS, config.store_n)

        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})  # setmaxnreg needs a register cap
        block = T.cta_id([grid.workers * cluster])
        if cluster > 1:
            T.cta_id_in_cluster([cluster])
        warp = T.warp_id([4 + warps])
        lane = T.lane_id([32])

        # Swizzled tiles need 1024-byte alignment. `align` counts from the pool's base, so static
        # shared memory, which would shift that base, must not be added.
        pool = T.SMEMPool()
        x_tiles = pool.alloc((config.stages, tile_m, TILE_K), dtype, align=1024)
        w_tiles = pool.alloc((config.stages, tile_n, TILE_K), dtype, align=1024)
        writer = Writer(pool, warps, config.store_n, dtype)
        ring = Ring(pool, config.stages, warps, cluster)
        pool.commit()
        if warp == 1 and lane == 0:
            tma.prefetch(x_map)
            tma.prefetch(w_map)
            tma.prefetch(y_map)
        ring.initialise(warp == 0 and lane == 0)

        if warp < 4:
            if config.consumers == 2:
                T.ptx.setmaxnreg.dec.sync.aligned.u32(40)
            if warp == 0:
                if T.cuda.elect_sync():
                    produce(ring, x_tiles, w_tiles, x_map, w_map, block)
        else:
            if config.consumers == 2:
                T.ptx.setmaxnreg.inc.sync.aligned.u32(232)
            sums = T.alloc_local((slabs, tile_n // 2), "float32")
            bias = T.meta_var(Bias(bias_vector, tile_n, lane) if biased else None)
            first_row: T.let = (warp // 4 - 1) * slabs * wgmma.ROWS
            x_tile = T.local_scalar("uint64")
            w_tile = T.local_scalar("uint64")
            wgmma.describe(x_tile, x_tiles.ptr_to([0, first_row, 0]))
            wgmma.describe(w_tile, w_tiles.ptr_to([0, 0, 0]))
            writer.start()
            for tile in T.serial(block // cluster, grid.tiles, step=grid.workers):
                column: T.int32 = grid.origin(tile, block % cluster)[1]
                if biased:
                    bias.fetch(column)
                accumulate(ring, sums, x_tile, w_tile, lane)
                row: T.int32 = grid.origin(tile, block % cluster)[0] + first_row
                for slab in T.unroll(slabs):
                    at = T.meta_var(row + slab * wgmma.ROWS + warp % 4 * WARP_ROWS)
                    writer.write(sums, slab, bias, y_map, at, column, warp - 4, lane)
            writer.finish()

    x, w, bias, y = main.params
    params = [x, w, bias, y] if biased else [x, w, y]
    return tirx.PrimFunc(params, main.body, main.ret_type, main.attrs)
