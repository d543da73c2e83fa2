"""The persistent kernel of a grouped product."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.collective.tile_scheduler import GroupedWorkTile, TileScheduler
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import pdl, tma, wgmma
from tuner.schedules.cuda.ptx.arithmetic import in_registers
from tuner.schedules.cuda.ptx.memory import View, evict_first
from tuner.schedules.cuda.sm90.experts.config import (
    MOST_GROUPS,
    ExpertsConfig,
    as_gemm,
)
from tuner.schedules.cuda.sm90.experts.copying import Copier
from tuner.schedules.cuda.sm90.experts.epilogue import Results, Store
from tuner.schedules.cuda.sm90.experts.mainloops import ExpertScales, mainloop_for
from tuner.schedules.cuda.sm90.experts.operands import Product
from tuner.schedules.cuda.sm90.experts.routing import load_word
from tuner.schedules.cuda.sm90.experts.unswapped import (
    UnswappedMainloop,
    UnswappedResults,
    UnswappedScales,
    UnswappedStore,
)
from tuner.schedules.cuda.sm90.gemm.base import BATCH_COLUMNS
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Share
from tuner.schedules.cuda.sm90.gemm.operands import Operands
from tuner.schedules.device import Device
from tuner.schedules.generic.lowering.machine import only_if


class _Tile(GroupedWorkTile):
    """The ends need not rise, nor lie within x. A group past the last has x's remaining rows."""

    def __init__(self, grid: TileScheduler, product: Product, ends: Buffer, rank: Expr) -> None:
        rows, count = product.rows, product.groups

        def end_of(group: Expr) -> Expr:
            own = T.min(ends[T.min(group, count - 1)], rows)
            return T.Select(group < count, T.max(own, self.start), rows)

        super().__init__(grid, rank, count + int(not product.is_sorted), end_of)


def _described(tensor: Buffer | View, *box: int) -> Expr:
    descriptor = tma.new_descriptor()
    tma.encode(descriptor, tensor, box)
    return descriptor


def _w_source(product: Product, *box: int) -> Expr:
    if product.spec.packed:
        return product.w
    _, rows, columns = shape = (*product.w.shape,)
    strides = T.cast(rows, "int64") * columns, columns, 1
    return _described(View(product.w.data, shape, product.w.dtype, strides), 1, *box)


def launch(product: Product, config: ExpertsConfig, device: Device) -> None:
    """Consumers come first. Two of them take registers from a whole warpgroup of producers."""
    spec, io = product.spec, Operands(as_gemm(product.spec))
    slots, is_blocked = config.slots(io.traits, device), io.traits.blocked
    cluster, x_box = config.cluster_m, (config.tile_m, BATCH_COLUMNS if spec.low_bit else io.stride)
    x_maps = [] if product.tokens else [_described(product.x, *x_box)]
    w_source = _w_source(product, wgmma.ROWS // cluster, io.stride)
    y_map, one_row = (_described(product.y, n, ROW_BYTES // 2) for n in (config.boxes[0].rows, 1))
    tile, warps = (config.tile_m, config.tile_n // product.parts), 4 * config.consumers
    grid = TileScheduler((product.rows, product.columns), tile, (cluster, 1), 8 // cluster, slots)
    steps, moves_registers = T.ceildiv(product.x.shape[1], io.stride), config.consumers > 1
    copiers = (3 if moves_registers else 1) if product.tokens else int(is_blocked)
    producer, consumer = config.split_registers(io.traits, product.tokens is not None)
    threads = 32 * (warps + (4 if moves_registers else 1 + copiers))
    mainloop_type, scales_type, results_type, store_type = (
        (mainloop_for(spec), ExpertScales, Results, Store)
        if config.swapped
        else (UnswappedMainloop, UnswappedScales, UnswappedResults, UnswappedStore)
    )

    @contextmanager
    def each_tile(ahead: Callable[[_Tile], None] | None = None) -> Iterator[_Tile]:
        """`ahead` gets the first tile before the previous kernel has finished, if that is known."""
        work = _Tile(grid, product, ends, block % cluster)
        (number,) = in_registers([block // cluster], "int32")
        work.seek(number)
        if config.early_start and product.has_early_ends:
            if ahead:
                with only_if(work.found()):
                    ahead(work)
            pdl.wait()
        with T.While(work.found()):
            yield work
            T.buffer_store(number.source, number + slots, [0])
            work.seek(number)

    def w_share(work: _Tile) -> Share:
        rows = [product.w_row(work.column, own) for own in range(config.tile_n // wgmma.ROWS)]
        return Share(w_source, (work.group, rows), grid.column_multicast(block % cluster))

    def produce() -> None:
        first_steps, policy = T.min(steps, config.stages), evict_first() if config.evict_w else None
        with (
            each_tile(lambda work: mainloop.prefetch_w(w_share(work), 0, first_steps)) as work,
            T.serial(steps, unroll=False) as step,
        ):
            x = Share(x_maps[0], work.row) if x_maps else None
            mainloop.load(x, w_share(work), step, policy)
        if config.early_start:
            pdl.launch_dependents()
        pipeline.drain()

    def copy() -> None:
        copier = Copier(product, mainloop, scales, 32 * copiers, thread - 32 * (warps + 1))
        with each_tile() as work:
            copier.copy(work.row, work.end, w_share(work).first, steps)
        T.evaluate(T.ptx.cp.async_.wait_all())  # the warp must not exit with copies in flight

    def consume() -> None:
        rows, columns = config.accumulators
        acc = T.alloc_local((rows // wgmma.ROWS // config.consumers, columns // 2), io.acc_type)
        mainloop.start(warp // 4 * 2 * wgmma.ROWS)
        with each_tile() as work:
            store.end, store.one_row, store.interleaved = work.end, one_row, product.interleaved
            column = work.column + warp // 4 * (tile[1] // config.consumers)
            results = results_type(product, acc, work, column, thread)
            mainloop.multiply(acc, steps, thread, scales)
            store.write(results, work.row, column)
        store.finish()

    bounds = {"tirx.launch_bounds_min_blocks_per_sm": config.blocks(io.traits)}
    with T.attr({"tirx.device_entry": True}), T.attr(bounds):
        block = T.cta_id([slots * cluster])
        if cluster > 1:
            T.cta_id_in_cluster([cluster])
        warp, lane = T.warp_id([threads // 32]), T.lane_id([32])
        thread, pool = warp * 32 + lane, T.SMEMPool()
        count, boxes = config.store_slots(io.traits), config.boxes_of(product.parts)
        store = store_type(pool, warps, count, boxes, {ROW_BYTES: y_map}, warp, lane)
        mainloop = mainloop_type(pool, config, io, warps * 32)
        scales = scales_type(pool, config, io, warp, lane) if is_blocked else None
        pipeline = mainloop.make_pipeline(pool, warps, cluster, copiers)
        ends = pool.alloc((MOST_GROUPS,), "int32", align=16)
        pool.commit()

        with only_if(thread == 0):
            tma.prefetch_descriptors(*x_maps, y_map, one_row, *[w_source] * (not spec.packed))
        pipeline.initialise(thread == 0)
        if config.early_start and not product.has_early_ends:
            pdl.wait()
        with T.serial(T.ceildiv(product.groups - thread, threads)) as at:
            group = at * threads + thread
            T.buffer_store(ends, load_word(product.ends, group, 0), [group])
        T.evaluate(T.cuda.cta_sync())

        with T.If(warp < warps):
            with T.Then():
                if moves_registers:
                    T.evaluate(T.ptx.setmaxnreg.inc.sync.aligned.u32(consumer))
                consume()
            with T.Else():
                if moves_registers:
                    T.evaluate(T.ptx.setmaxnreg.dec.sync.aligned.u32(producer))
                with only_if(warp == warps), only_if(T.cuda.elect_sync()):
                    produce()
                if copiers:
                    with only_if(T.And(warp > warps, warp <= warps + copiers)):
                        copy()
