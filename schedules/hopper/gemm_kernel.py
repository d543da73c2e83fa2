"""The Hopper GEMM: a producer thread streams tiles through a ring to wgmma warpgroups."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.dtypes import DTYPES
from tuner.ops.gemm_options import spec_of
from tuner.schedules.hopper import finish, launch, tma, wgmma
from tuner.schedules.hopper.base import pipeline_for
from tuner.schedules.hopper.block_scales import BlockScales, RowFactors
from tuner.schedules.hopper.epilogue import WARP_ROWS, TileVectors, Writer
from tuner.schedules.hopper.gemm import HopperGemmConfig
from tuner.schedules.hopper.mainloop import Stages
from tuner.schedules.hopper.operands import Operands, evict_first
from tuner.schedules.hopper.ring import Ring
from tuner.schedules.hopper.scheduler import TileScheduler


def trace(config: HopperGemmConfig, workload: Workload, sms: int) -> tirx.PrimFunc:
    spec = spec_of(workload)
    pipeline, io = pipeline_for(spec), Operands(spec)
    tile_m, tile_n, cluster = config.tile_m, config.tile_n, config.cluster
    cluster_m, cluster_n = config.cluster_m, config.cluster_n
    warps, turns = 4 * config.consumers, 2 if config.ping_pong else 1
    x_rows, w_rows = tile_m // cluster_n, tile_n // cluster_m  # what one block loads for all
    store_bytes = config.store_bytes(pipeline)

    slots, overlaps = config.slots(sms), config.slabs == 1 and tile_n <= 128
    grid = TileScheduler(io.m, io.n, tile_m, tile_n, cluster_m, cluster_n, config.group, slots)
    stride = pipeline.loaded_bytes // DTYPES[spec.dtype].itemsize  # of a step, in elements
    steps = T.truncdiv(io.stored_k + stride - 1, stride)

    @T.inline
    def produce(ring: Any, stages: Any, x_map: Any, w_map: Any, block: Any) -> None:
        rank = T.meta_var(block % cluster)
        x_row = T.meta_var(rank // cluster_m * x_rows)
        w_row = T.meta_var(rank % cluster_m * w_rows)
        x_sharers = T.meta_var(grid.same_rows(rank) if cluster_n > 1 else None)
        w_sharers = T.meta_var(grid.same_columns(rank) if cluster_m > 1 else None)
        policy = T.meta_var(evict_first() if config.evict_w else None)
        for tile in T.serial(block // cluster, grid.tiles, step=grid.workers):
            row: T.int32 = grid.origin(tile, rank)[0] + x_row
            column: T.int32 = grid.origin(tile, rank)[1] + w_row
            for step in T.serial(steps, unroll=False):
                ring.acquire(stages.stage_bytes)
                at, full = T.meta_var((step * stride, ring.barrier()))
                tma.load(stages.a_box(ring.stage, x_row), x_map, row, at, full, x_sharers)
                tma.load(
                    stages.b_box(ring.stage, w_row), w_map, column, at, full, w_sharers, policy
                )
                ring.advance()
        if config.early_start:
            launch.let_next_start()
        ring.drain()

    @T.inline
    def produce_scales(ring: Any, scales: Any, block: Any, lane: Any) -> None:
        for tile in T.serial(block // cluster, grid.tiles, step=grid.workers):
            row: T.int32 = grid.origin(tile, block % cluster)[0]
            column: T.int32 = grid.origin(tile, block % cluster)[1]
            scales.produce(ring, row, column, 0, steps, lane)
        scales.drain()

    @T.inline
    def multiply_in_turn(ring: Any, stages: Any, sums: Any, tile: Any, thread: Any) -> None:
        """Ping-pong: one consumer multiplies a whole tile while the other stores its last."""
        me = T.meta_var(thread // 128)

        @T.inline
        def hand_over() -> None:
            if tile + grid.workers < grid.tiles:
                T.ptx.bar.arrive(T.cast(2 - me, "uint32"), T.uint32(256))

        # A barrier's phase is one bit, so a consumer must not wait on a stage two laps ahead.
        if tile >= grid.workers:
            T.ptx.bar.sync(T.cast(1 + me, "uint32"), T.uint32(256))
            ring.skip(steps)
        stages.multiply(ring, sums, steps, thread, issued=hand_over)

    @T.inline
    def consume(
        ring: Any,
        stages: Any,
        scales: Any,
        writer: Any,
        y_map: Any,
        block: Any,
        warp: Any,
        lane: Any,
    ) -> None:
        sums = T.alloc_local((config.slabs, tile_n // 2), finish.sum_type(spec))
        vectors = TileVectors(io, config.slabs, tile_n, lane)
        me: T.let = warp // 4
        first_row = T.meta_var(0 if config.ping_pong else me * config.slabs * wgmma.ROWS)
        warp_row = T.meta_var(first_row + warp % 4 * WARP_ROWS)
        first_tile = T.meta_var(block // cluster + me % turns * grid.workers)
        stages.start(first_row)
        writer.start()
        for tile in T.serial(first_tile, grid.tiles, step=grid.workers * turns):
            row: T.int32 = grid.origin(tile, block % cluster)[0] + warp_row
            column: T.int32 = grid.origin(tile, block % cluster)[1]
            vectors.fetch(row, column)
            if config.ping_pong:
                multiply_in_turn(ring, stages, sums, tile, warp * 32 + lane)
            else:
                factors = T.meta_var(
                    RowFactors(scales, tile_n, warp_row + lane // 4, column)
                    if spec.blocked
                    else None
                )
                stages.multiply(ring, sums, steps, warp * 32 + lane, factors)
            for slab in T.unroll(config.slabs):
                writer.write(sums, slab, vectors, y_map, row + slab * wgmma.ROWS, column, warp)
        writer.finish()

    @T.prim_func
    def main(
        x: T.handle, w: T.handle, bias: T.handle, x_scale: T.handle, w_scale: T.handle, y: T.handle
    ) -> None:
        io.match(x, w, bias, x_scale, w_scale, y)
        x_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        w_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        y_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        tma.encode(x_map, io.x, x_rows, pipeline.loaded_bytes, spec.allow_tf32)
        tma.encode(w_map, io.w, w_rows, pipeline.loaded_bytes, spec.allow_tf32)
        tma.encode(y_map, io.y, WARP_ROWS, store_bytes)

        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})  # setmaxnreg needs a register cap
        block = T.cta_id([grid.workers * cluster])
        if cluster > 1:
            T.cta_id_in_cluster([cluster])
        warp = T.warp_id([4 + warps])
        lane = T.lane_id([32])
        pool = T.SMEMPool()
        writer = Writer(pool, warps, store_bytes, spec.out_dtype)
        stages = Stages(pool, config.stages, tile_m, tile_n, spec, warps * 32, overlaps)
        scales = T.meta_var(BlockScales(pool, config.stages, tile_m, io) if spec.blocked else None)
        ring = Ring(pool, config.stages, pipeline, warps // turns, cluster)
        pool.commit()

        if warp == 1 and lane == 0:
            tma.prefetch_descriptor(x_map)
            tma.prefetch_descriptor(w_map)
            tma.prefetch_descriptor(y_map)
            if config.early_start:
                first_column: T.int32 = grid.origin(block // cluster, block % cluster)[1]
                for step in T.serial(T.min(steps, config.stages), unroll=False):
                    tma.prefetch(w_map, first_column + block % cluster_m * w_rows, step * stride)
        ring.initialise(warp == 0 and lane == 0)
        if config.early_start:
            launch.wait_for_previous()

        if warp < 4:
            if config.consumers == 2:
                T.ptx.setmaxnreg.dec.sync.aligned.u32(40)
            if warp == 0:
                if T.cuda.elect_sync():
                    produce(ring, stages, x_map, w_map, block)
            elif spec.blocked:
                if warp == 1:
                    produce_scales(ring, scales, block, lane)
        else:
            if config.consumers == 2:
                T.ptx.setmaxnreg.inc.sync.aligned.u32(232)
            consume(ring, stages, scales, writer, y_map, block, warp - 4, lane)

    return launch.entry(main, workload, config.early_start)
