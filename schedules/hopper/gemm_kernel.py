"""The Hopper GEMM: a producer thread streams tiles through a ring to wgmma warpgroups."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload, get_operator
from tuner.ops.dtypes import DTYPES
from tuner.ops.gemm import has_bias
from tuner.schedules.hopper import launch, tma, wgmma
from tuner.schedules.hopper.base import TILE_K, TMA_ALIGNMENT
from tuner.schedules.hopper.epilogue import WARP_ROWS, Bias, Writer
from tuner.schedules.hopper.gemm import HopperGemmConfig
from tuner.schedules.hopper.mainloop import Stages
from tuner.schedules.hopper.ring import Ring
from tuner.schedules.hopper.scheduler import TileScheduler


def trace(config: HopperGemmConfig, workload: Workload, sms: int) -> tirx.PrimFunc:
    """`main(x, w, [bias], y)`, with M, N, K and the row strides of x and w as run-time values."""
    dtype, biased = DTYPES[workload.dtype].long_name, has_bias(workload)
    tile_m, tile_n, cluster = config.tile_m, config.tile_n, config.cluster
    cluster_m, cluster_n = config.cluster_m, config.cluster_n
    warps, turns = 4 * config.consumers, 2 if config.ping_pong else 1
    x_rows, w_rows = tile_m // cluster_n, tile_n // cluster_m  # what one block loads for all

    m, n, k, x_stride, w_stride = (tirx.Var(name, "int32") for name in ("m", "n", "k", "xs", "ws"))
    grid = TileScheduler(m, n, tile_m, tile_n, cluster_m, cluster_n, config.group, sms)
    steps = T.truncdiv(k + TILE_K - 1, TILE_K)

    @T.inline
    def produce(ring: Any, stages: Any, x_map: Any, w_map: Any, block: Any) -> None:
        rank = T.meta_var(block % cluster)
        x_row = T.meta_var(rank // cluster_m * x_rows)
        w_row = T.meta_var(rank % cluster_m * w_rows)
        for tile in T.serial(block // cluster, grid.tiles, step=grid.workers):
            row: T.int32 = grid.origin(tile, rank)[0] + x_row
            column: T.int32 = grid.origin(tile, rank)[1] + w_row
            for step in T.serial(steps, unroll=False):
                ring.acquire(config.stage_bytes)
                tma.load(stages.a.ptr_to([ring.stage, x_row, 0]), x_map, row, step * TILE_K,
                         ring.barrier(), cluster_n, grid.same_rows(rank))  # fmt: skip
                tma.load(stages.b.ptr_to([ring.stage, w_row, 0]), w_map, column, step * TILE_K,
                         ring.barrier(), cluster_m, grid.same_columns(rank))  # fmt: skip
                ring.advance()
        ring.drain()

    @T.inline
    def multiply_in_turn(ring: Any, stages: Any, sums: Any, tile: Any, me: Any, lane: Any) -> None:
        """Ping-pong: one consumer multiplies a whole tile while the other stores its last."""

        @T.inline
        def hand_over() -> None:
            if tile + grid.workers < grid.tiles:
                T.ptx.bar.arrive(T.cast(2 - me, "uint32"), T.uint32(256))

        # A barrier's phase is one bit, so a consumer must not wait on a stage two laps ahead.
        if tile >= grid.workers:
            T.ptx.bar.sync(T.cast(1 + me, "uint32"), T.uint32(256))
            ring.skip(steps)
        stages.multiply(ring, sums, steps, lane, hand_over)

    @T.prim_func
    def main(x_: T.handle, w_: T.handle, bias_: T.handle, y_: T.handle) -> None:
        x = T.match_buffer(x_, (m, k), dtype, strides=(x_stride, 1), align=TMA_ALIGNMENT)
        w = T.match_buffer(w_, (n, k), dtype, strides=(w_stride, 1), align=TMA_ALIGNMENT)
        bias = T.match_buffer(bias_, (n,), dtype, align=TMA_ALIGNMENT)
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
        pool = T.SMEMPool()
        stages = Stages(pool, config.stages, tile_m, tile_n, dtype)
        writer = Writer(pool, warps, config.store_n, dtype)
        ring = Ring(pool, config.stages, warps // turns, cluster)
        pool.commit()

        if warp == 1 and lane == 0:
            tma.prefetch_descriptor(x_map)
            tma.prefetch_descriptor(w_map)
            tma.prefetch_descriptor(y_map)
            if config.early_start:
                first_column: T.int32 = grid.origin(block // cluster, block % cluster)[1]
                for step in T.serial(T.min(steps, config.stages), unroll=False):
                    tma.prefetch(w_map, first_column + block % cluster_m * w_rows, step * TILE_K)
        ring.initialise(warp == 0 and lane == 0)
        if config.early_start:
            launch.wait_for_previous()

        if warp < 4:
            if config.consumers == 2:
                T.ptx.setmaxnreg.dec.sync.aligned.u32(40)
            if warp == 0:
                if T.cuda.elect_sync():
                    produce(ring, stages, x_map, w_map, block)
        else:
            if config.consumers == 2:
                T.ptx.setmaxnreg.inc.sync.aligned.u32(232)
            sums = T.alloc_local((config.slabs, tile_n // 2), "float32")
            tile_bias = T.meta_var(Bias(bias, tile_n, lane) if biased else None)
            me: T.let = warp // 4 - 1
            first_row = T.meta_var(0 if config.ping_pong else me * config.slabs * wgmma.ROWS)
            first_tile = T.meta_var(block // cluster + me % turns * grid.workers)
            stages.start(first_row)
            writer.start()
            for tile in T.serial(first_tile, grid.tiles, step=grid.workers * turns):
                column: T.int32 = grid.origin(tile, block % cluster)[1]
                if biased:
                    tile_bias.fetch(column)
                if config.ping_pong:
                    multiply_in_turn(ring, stages, sums, tile, me, lane)
                else:
                    stages.multiply(ring, sums, steps, lane)
                row: T.int32 = grid.origin(tile, block % cluster)[0] + first_row
                for slab in T.unroll(config.slabs):
                    at = T.meta_var(row + slab * wgmma.ROWS + warp % 4 * WARP_ROWS)
                    writer.write(sums, slab, tile_bias, y_map, at, column, warp - 4, lane)
            writer.finish()

    kernel = get_operator(workload.op).signed(main, workload)
    return launch.starting_early(kernel) if config.early_start else kernel
