"""A persistent product of rows that come in groups, each with a weight of its own."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.epilogue import Epilogue
from tuner.ops.gemm.options import spec_for
from tuner.ops.tir.expressions import as_float
from tuner.schedules.cuda.collective.broadcast import BroadcastOperands
from tuner.schedules.cuda.collective.epilogue import ThreadEpilogue
from tuner.schedules.cuda.collective.epilogue_store import TransposedStore
from tuner.schedules.cuda.collective.tile_scheduler import GroupedWorkTile, TileScheduler
from tuner.schedules.cuda.layouts import ROW_BYTES, Box
from tuner.schedules.cuda.ptx import pdl, tma, wgmma
from tuner.schedules.cuda.ptx.arithmetic import in_registers
from tuner.schedules.cuda.ptx.memory import View
from tuner.schedules.cuda.sm90.experts.config import MOST_GROUPS, STORE_SLOTS, ExpertsConfig
from tuner.schedules.cuda.sm90.experts.routing import load_word
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Share
from tuner.schedules.cuda.sm90.gemm.mainloop.boxed import Boxes
from tuner.schedules.cuda.sm90.gemm.mainloop.dense import DenseMainloop
from tuner.schedules.cuda.sm90.gemm.operands import Operands
from tuner.schedules.generic.lowering.machine import only_if

_STEP = ROW_BYTES // 2  # columns of a k-tile


@dataclass(frozen=True)
class Product:
    """`y = finish(x @ w.T)`, for one w or for a gate and its up. Each is [groups, N, K]."""

    x: Buffer | View
    weights: Sequence[Buffer | View]
    y: Buffer | View
    ends: View  # of the groups
    dtype: str
    bias: Callable[[int, Expr, Expr], Expr] | None  # by the weight, the group and the column
    finish: Callable[[Callable[[int], Expr]], Expr] | None = None  # of each weight's biased sum
    clears_rest: bool = False  # whether the rows after the last group become zeros

    @property
    def groups(self) -> Expr:
        return self.ends.shape[0]

    @property
    def columns(self) -> Expr:
        return self.y.shape[1]


class _Tile(GroupedWorkTile):
    """The ends need not rise, nor lie within x. A group past the last has x's remaining rows."""

    def __init__(self, grid: TileScheduler, product: Product, ends: Buffer) -> None:
        rows, count = product.x.shape[0], product.groups

        def end_of(group: Expr) -> Expr:
            own = T.min(ends[T.min(group, count - 1)], rows)
            return T.Select(group < count, T.max(own, self.start), rows)

        super().__init__(grid, 0, count + int(product.clears_rest), end_of)


class _Mainloop(DenseMainloop):
    """A share of w starts at a group and a column. The MMA tiles take the weights in turn."""

    def w_boxes(self, w: Share, step: Expr) -> Boxes:
        (group, column), count = w.first, len(w.source)
        for mma_tile in range(self.w_rows // wgmma.ROWS):
            box = self.loaded.ptr_to([self.pipeline.stage, mma_tile * wgmma.ROWS, 0])
            at = group, column + mma_tile // count * wgmma.ROWS, step * self.stride
            yield w.source[mma_tile % count], box, at


class _Store(TransposedStore):
    """A box that crosses its group's `end` is stored row by row, through `one_row`."""

    end: Expr
    one_row: Expr

    def _store(self, mma_tile: int, box: Box, slot: int, row: Expr, column: Expr) -> None:
        first = row + box.first
        with T.If(first + box.rows <= self.end):
            with T.Then():
                super()._store(mma_tile, box, slot, row, column)
            with T.Else(), T.serial(self.end - first, unroll=False) as own:
                source = self.slots.ptr_to([self.warp // 4, slot, own * ROW_BYTES])
                tma.store(source, self.one_row, (first + own, column + mma_tile * wgmma.ROWS))


class _Results(BroadcastOperands):
    """It finishes eight rows at a time, since registers do not hold a second tile."""

    def __init__(
        self, product: Product, sums: Buffer, group: Expr, column: Expr, lane: Expr
    ) -> None:
        """Start loading the biases of the thread's columns, of which `column` is the first."""
        self.product, self.sums, self.group, count = product, sums, group, len(product.weights)
        values = T.alloc_local((2 // count, int(sums.shape[1])), "float32")
        plain = ThreadEpilogue(Epilogue((), product.dtype), {})
        super().__init__(plain, values, True, lane, lambda index: index)
        self.biases: dict[tuple[int, int], Expr] = {}
        if bias := product.bias:
            for tile, lower in itertools.product(range(2), repeat=2):
                own = T.min(column + tile // count * wgmma.ROWS + 8 * lower, product.columns - 1)
                value = as_float(bias(tile % count, T.min(group, product.groups - 1), own))
                (self.biases[tile, lower],) = in_registers([value], "float32")

    def finish(self, mma_tile: int, g: Expr) -> Buffer:
        product = self.product
        tiles = range(mma_tile, mma_tile + len(product.weights))
        for own in range(4):
            sums = [self.sums[tile, 4 * g + own] for tile in tiles]
            if self.biases:
                sums = [sums[tile - mma_tile] + self.biases[tile, own // 2] for tile in tiles]
            sums = in_registers(sums, "float32")
            value = product.finish(sums.__getitem__) if product.finish else sums[0]
            if product.clears_rest:
                value = T.Select(self.group < product.groups, value, T.float32(0))
            T.buffer_store(self.acc, value, [mma_tile, 4 * g + own])
        return super().finish(mma_tile, g)


def _described(tensor: Buffer | View, *box: int) -> Expr:
    descriptor = tma.new_descriptor()
    tma.encode(descriptor, tensor, box)
    return descriptor


def rows_of(w: Buffer, first: Expr, apart: int, count: Expr) -> View:
    """So many of each group's rows, from `first` on and `apart` from each other."""
    (groups, rows, _), k = w.shape, T.cast(w.shape[2], "int64")
    start = T.handle_add_byte_offset(w.data, first * k * (w.dtype.bits // 8))
    shape, strides = (groups, count, w.shape[2]), (rows * k, apart * k, 1)
    return View(start, shape, w.dtype, strides)


def launch(product: Product, config: ExpertsConfig, slots: int) -> None:
    """Consumers come first. Two of them take registers from a whole warpgroup of producers."""
    x_map = _described(product.x, config.tile_m, _STEP)
    w_maps = [_described(w, 1, wgmma.ROWS, _STEP) for w in product.weights]
    y_map, one_row = (_described(product.y, rows, _STEP) for rows in (config.boxes[0].rows, 1))
    tile, warps = (config.tile_m, config.tile_n // len(w_maps)), 4 * config.consumers
    grid = TileScheduler((product.x.shape[0], product.columns), tile, (1, 1), 8, slots)
    steps, moves_registers = T.ceildiv(product.x.shape[1], _STEP), config.consumers > 1
    threads = 32 * (warps + (4 if moves_registers else 1))

    def produce() -> None:
        work = _Tile(grid, product, ends)
        x, w = Share(x_map, work.row), Share(w_maps, (work.group, work.column))
        with T.serial(block, work.tiles, step=slots) as number:
            work.seek(number)
            with T.serial(steps, unroll=False) as step:
                mainloop.load(x, w, step, None)
        if config.early_start:
            pdl.launch_dependents()

    def consume() -> None:
        work, acc = _Tile(grid, product, ends), T.alloc_local((2, config.tile_m // 2), "float32")
        store.end, store.one_row = work.end, one_row
        mainloop.start(warp // 4 * 2 * wgmma.ROWS)
        with T.serial(block, work.tiles, step=slots) as number:
            work.seek(number)
            column = work.column + warp // 4 * (tile[1] // config.consumers)
            results = _Results(product, acc, work.group, column + warp % 4 * 16 + lane // 4, lane)
            mainloop.multiply(acc, steps, thread)
            store.write(results, work.row, column)
        store.finish()

    with T.attr({"tirx.device_entry": True}), T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1}):
        block, warp, lane = T.cta_id([slots]), T.warp_id([threads // 32]), T.lane_id([32])
        thread, pool = warp * 32 + lane, T.SMEMPool()
        store = _Store(pool, warps, STORE_SLOTS, config.boxes, {ROW_BYTES: y_map}, warp, lane)
        mainloop = _Mainloop(pool, config, Operands(spec_for(product.dtype)), warps * 32)
        pipeline = mainloop.make_pipeline(pool, warps)
        ends = pool.alloc((MOST_GROUPS,), "int32", align=16)
        pool.commit()

        with only_if(thread == 0):
            tma.prefetch_descriptors(x_map, *w_maps, y_map, one_row)
        pipeline.initialise(thread == 0)
        if config.early_start:
            pdl.wait()
        with T.serial(T.ceildiv(product.groups - thread, threads)) as at:
            group = at * threads + thread
            T.buffer_store(ends, load_word(product.ends, group, 0), [group])
        T.evaluate(T.cuda.cta_sync())

        with T.If(warp < warps):
            with T.Then():
                if moves_registers:
                    T.evaluate(T.ptx.setmaxnreg.inc.sync.aligned.u32(232))
                consume()
            with T.Else():
                if moves_registers:
                    T.evaluate(T.ptx.setmaxnreg.dec.sync.aligned.u32(40))
                with only_if(warp == warps), only_if(T.cuda.elect_sync()):
                    produce()
