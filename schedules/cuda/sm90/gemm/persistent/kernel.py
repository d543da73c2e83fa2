"""The persistent GEMM: a producer thread streams tiles through a pipeline to wgmma consumers."""

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tuner.ops import Workload
from tuner.ops.gemm.options import spec_of
from tuner.schedules.cuda.collective.broadcast import BroadcastOperands
from tuner.schedules.cuda.collective.epilogue_store import EpilogueStore, TransposedStore
from tuner.schedules.cuda.collective.gated import GatedOperands
from tuner.schedules.cuda.collective.ordered_barrier import OrderedBarrier
from tuner.schedules.cuda.collective.tile_scheduler import TileScheduler, WorkTile
from tuner.schedules.cuda.layouts import ROW_BYTES, Box
from tuner.schedules.cuda.ptx import pdl, tma, wgmma
from tuner.schedules.cuda.ptx.memory import evict_first
from tuner.schedules.cuda.signature import entry
from tuner.schedules.cuda.sm90.gemm.base import is_gated
from tuner.schedules.cuda.sm90.gemm.mainloop import halves
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Mainloop, Share, Source
from tuner.schedules.cuda.sm90.gemm.mainloop.block_scales import FetchedScales
from tuner.schedules.cuda.sm90.gemm.mainloop.kinds import mainloop_for
from tuner.schedules.cuda.sm90.gemm.mainloop.sources import sources
from tuner.schedules.cuda.sm90.gemm.operands import Operands
from tuner.schedules.cuda.sm90.gemm.persistent.config import GemmConfig
from tuner.schedules.device import Device

Store = EpilogueStore | TransposedStore


def trace(config: GemmConfig, workload: Workload, device: Device) -> PrimFunc:
    spec = spec_of(workload)
    io = Operands(spec)
    traits, cluster, cluster_m = io.traits, config.cluster, config.cluster_m
    warps, tiles_in_flight = 4 * config.consumers, 2 if config.ping_pong else 1
    x_rows = config.tile_m // config.cluster_n  # that one block loads for all
    boxes, store_slots = config.boxes(traits), config.store_slots(traits)
    grid = TileScheduler(
        (io.m, io.n), (config.tile_m, config.tile_n), (cluster_m, config.cluster_n), config.group,
        config.slots(device.units),
    )  # fmt: skip
    order = OrderedBarrier(2)

    def register_of(index: Expr) -> Expr:
        return index if spec.w_parts == 1 else halves.register_of(index, config.columns // 2)

    def operands_of(acc: Buffer, lane: Expr) -> BroadcastOperands:
        if is_gated(spec):
            return GatedOperands(io.epilogue, acc, lane)
        return BroadcastOperands(io.epilogue, acc, config.swapped, lane, register_of)

    def counted(column: Expr) -> Expr:
        """A column of the product, as the operands count it."""
        return column // 2 if is_gated(spec) else column

    store_type = TransposedStore if config.swapped else EpilogueStore

    @T.inline
    def prefetch(mainloop: Mainloop, w_source: Source, block: Expr) -> None:
        work = WorkTile(grid, block % cluster)
        work.seek(block // cluster)
        w = T.meta_var(Share(w_source, work.column, grid.column_multicast(block % cluster)))
        mainloop.prefetch_w(w, 0, T.min(io.steps, mainloop.w_slots))

    @T.inline
    def produce(mainloop: Mainloop, x_map: Expr, w_source: Source, block: Expr) -> None:
        policy = T.meta_var(evict_first() if config.evict_w else None)
        work = WorkTile(grid, block % cluster)
        x = T.meta_var(Share(x_map, work.row, grid.row_multicast(block % cluster)))
        w = T.meta_var(Share(w_source, work.column, grid.column_multicast(block % cluster)))
        for tile in T.serial(block // cluster, grid.tiles, step=grid.workers):
            work.seek(tile)
            for step in T.serial(io.steps, unroll=False):
                mainloop.load(x, w, step, policy)
        if config.early_start:
            pdl.launch_dependents()
        mainloop.pipeline.drain()

    @T.inline
    def ping_pong(mainloop: Mainloop, acc: Buffer, tile: Expr, thread: Expr) -> None:
        """One consumer multiplies a whole tile while the other runs its epilogue."""

        @T.inline
        def hand_over() -> None:
            if tile + grid.workers < grid.tiles:
                order.arrive(thread)

        # A barrier's phase is one bit, so a consumer must not wait on a stage two phases ahead.
        if tile >= grid.workers:
            order.wait(thread)
            mainloop.skip(io.steps)
        mainloop.multiply(acc, io.steps, thread, issued=hand_over)

    @T.inline
    def consume(mainloop: Mainloop, store: Store, block: Expr, warp: Expr, lane: Expr) -> None:
        acc = T.alloc_local((config.mma_tiles, config.columns // 2), io.acc_type)
        swapped = T.meta_var(config.swapped)
        operands = T.meta_var(operands_of(acc, lane))
        me: T.let = warp // 4
        first = T.meta_var(0 if config.ping_pong else me * config.mma_tiles * wgmma.ROWS)
        down, across = T.meta_var((0, first) if swapped else (first, 0))
        mainloop.start(first)
        work = WorkTile(grid, block % cluster)
        first_tile = T.meta_var(block // cluster + me % tiles_in_flight * grid.workers)
        for tile in T.serial(first_tile, grid.tiles, step=grid.workers * tiles_in_flight):
            work.seek(tile)
            operands.fetch(work.row + down, counted(work.column + across), warp)
            if config.ping_pong:
                ping_pong(mainloop, acc, tile, warp * 32 + lane)
            elif spec.blocked:
                own_row = T.meta_var(work.row + down + warp % 4 * 16 + lane // 4)
                scales = T.meta_var(FetchedScales(io, acc, own_row, work.column, lane))
                mainloop.multiply(acc, io.steps, warp * 32 + lane, scales)
            else:
                mainloop.multiply(acc, io.steps, warp * 32 + lane)
            store.write(operands, work.row + down, counted(work.column + across), config.spare)
        store.finish()

    def encode_y(box: Box) -> Expr:
        descriptor, width = tma.new_descriptor(), min(box.width, ROW_BYTES)
        tma.encode(descriptor, io.y, (box.rows, width * 8 // io.y.dtype.bits))
        return descriptor

    def y_descriptors() -> dict[int, Expr]:
        return {width: encode_y(box) for width, box in {b.width: b for b in boxes[::-1]}.items()}

    @T.prim_func
    def main() -> None:
        io.declare()
        w_rows = T.meta_var(config.tile_n // cluster_m)
        x_map, w_source = T.meta_var(sources(io, x_rows, w_rows, config.early_start))
        y_maps = T.meta_var(y_descriptors())

        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})  # setmaxnreg needs a register cap
        block = T.cta_id([grid.workers * cluster])
        if cluster > 1:
            T.cta_id_in_cluster([cluster])
        warp = T.warp_id([4 + warps])
        lane = T.lane_id([32])
        pool = T.SMEMPool()
        store = store_type(pool, warps, store_slots, boxes, y_maps, warp - 4, lane)
        mainloop = mainloop_for(spec)(pool, config, io, warps * 32)
        pipeline = mainloop.make_pipeline(pool, warps // tiles_in_flight, cluster)
        pool.commit()

        if warp == 1 and lane == 0:
            tma.prefetch_descriptors(x_map, *(() if spec.in_blocks else w_source), *y_maps.values())
            if config.early_start:
                prefetch(mainloop, w_source, block)
        pipeline.initialise(warp == 0 and lane == 0)
        if config.early_start:
            pdl.wait()

        if warp < 4:
            if config.consumers > 1:
                T.ptx.setmaxnreg.dec.sync.aligned.u32(config.registers[0])
            if warp == 0:
                if T.cuda.elect_sync():
                    produce(mainloop, x_map, w_source, block)
        else:
            if config.consumers > 1:
                T.ptx.setmaxnreg.inc.sync.aligned.u32(config.registers[1])
            consume(mainloop, store, block, warp - 4, lane)

    return entry(main, workload, config.early_start, io.extras)
