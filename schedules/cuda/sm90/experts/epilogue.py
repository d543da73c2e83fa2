"""The epilogue of a grouped product, whose accumulators' rows are those of w."""

from itertools import product as combinations

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.epilogue import Epilogue
from tuner.ops.moe.declaration import mixed
from tuner.ops.tir.expressions import as_float
from tuner.schedules.cuda.collective.broadcast import BroadcastOperands
from tuner.schedules.cuda.collective.epilogue import ThreadEpilogue
from tuner.schedules.cuda.collective.epilogue_store import BoxStore, TransposedStore
from tuner.schedules.cuda.collective.tile_scheduler import GroupedWorkTile
from tuner.schedules.cuda.layouts import ROW_BYTES, Box
from tuner.schedules.cuda.ptx import shuffles, tma, wgmma
from tuner.schedules.cuda.ptx.arithmetic import in_registers, instruction, to_float
from tuner.schedules.cuda.ptx.memory import address, load_values
from tuner.schedules.cuda.sm90.experts.operands import Product


class RaggedStore(BoxStore):
    """A box that crosses its group's `end` is stored row by row, through `one_row`."""

    end: Expr
    one_row: Expr
    interleaved: bool  # whether a warp has eight columns in each half of a box, and not sixteen

    def _corner(self, mma_tile: int, box: Box, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        """A box's first row and column in y."""
        raise NotImplementedError

    def _store(self, mma_tile: int, box: Box, slot: int, row: Expr, column: Expr) -> None:
        first, left = self._corner(mma_tile, box, row, column)
        with T.If(first + box.rows <= self.end):
            with T.Then():
                super()._store(mma_tile, box, slot, row, column)
            with T.Else(), T.serial(self.end - first, unroll=False) as own:
                source = self.slots.ptr_to([self.warp // self.sharing, slot, own * ROW_BYTES])
                tma.store(source, self.one_row, (first + own, left))


class Store(RaggedStore, TransposedStore):
    def _matrix_row(self, q: Expr) -> tuple[str, Expr, Expr]:
        form, row, byte = super()._matrix_row(q)
        apart = self.warp % 4 * 16 + self.lane // 8 % 2 * (ROW_BYTES // 2)
        return form, row, apart if self.interleaved else byte

    def _corner(self, mma_tile: int, box: Box, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        return row + box.first, column + mma_tile * wgmma.ROWS


class Results(BroadcastOperands):
    """It finishes eight rows of y at a time, since registers do not hold a second tile."""

    swapped = True

    def __init__(
        self, product: Product, sums: Buffer, work: GroupedWorkTile, column: Expr, thread: Expr
    ) -> None:
        """Start loading the biases and the scales of the warpgroup's tile at `column`."""
        self.product, self.sums, self.group, spec = product, sums, work.group, product.spec
        (tiles, count), parts = map(int, sums.shape), product.parts
        shape = (tiles // parts, count) if self.swapped else (tiles, count // parts)
        plain = ThreadEpilogue(Epilogue((), spec.dtype), {})
        super().__init__(
            plain, T.alloc_local(shape, "float32"), self.swapped, thread % 32, lambda index: index
        )
        self.biases: dict[tuple[int, int], Expr] = {}
        self.w_scales: dict[tuple[int, int], Expr] = {}
        for tile, lower in combinations(range(2), repeat=2):
            row = product.w_row(column, tile) + thread // 32 % 4 * 16 + self.lane // 4 + 8 * lower
            if product.bias is not None:
                source = address(product.bias, *product.nearest(work.group, row))
                self.biases[tile, lower] = to_float(
                    load_values(source, 1, spec.dtype)[0], spec.dtype
                )
            if spec.w_scale in ("tensor", "row"):
                source = product.w_scale_at(work.group, row, 0)
                self.w_scales[tile, lower] = instruction("ld.global.f32", source)
        if self.w_scales and (scales := product.x_scale):
            self.x_scales = T.alloc_local((-(-int(sums.shape[1]) // 16),), "float32")
            for at in range(int(self.x_scales.shape[0])):
                row = product.x_row(work.row + at * 32 + self.lane)
                T.evaluate(T.ptx["ld.global.f32"](self.x_scales[at], address(scales, row, 0)))

    def finish(self, mma_tile: int, g: Expr) -> Buffer:
        product, tiles = self.product, self._linears(mma_tile, g)
        for own in range(4):
            if product.interleaved:
                value = self._paired(*tiles[own // 2][own % 2 :: 2])
            elif product.activates:
                value = mixed([tile[own] for tile in tiles].__getitem__, product.spec)
            else:
                value = tiles[0][own]
            if not product.is_sorted:
                value = T.Select(self.group < product.groups, value, T.float32(0))
            T.buffer_store(self.acc, value, [mma_tile, 4 * g + own])
        return super().finish(mma_tile, g)

    def _linears(self, mma_tile: int, g: Expr) -> list[list[Expr]]:
        return [self._linear(mma_tile + part, g) for part in range(self.product.parts)]

    def _linear(self, tile: int, g: Expr) -> list[Expr]:
        """The lane's four sums of a group of columns, with their scales and biases."""
        values = [self.sums[tile, 4 * g + own] for own in range(4)]
        if self.sums.dtype != "float32":
            values = [as_float(T.reinterpret("int32", value)) for value in values]
        if self.w_scales:
            of_x = T.alloc_local((2,), "float32")
            for j in range(2):
                shuffles.from_lane(
                    of_x[j], self.x_scales[g // 4], g % 4 * 8 + self.lane % 4 * 2 + j
                )
            values = [
                v * of_x[at % 2] * self.w_scales[tile, at // 2] for at, v in enumerate(values)
            ]
        if self.biases:
            values = [value + self.biases[tile, at // 2] for at, value in enumerate(values)]
        return in_registers(values, "float32")

    def _paired(self, upper: Expr, lower: Expr) -> Expr:
        """One of the eight inner values that a warp's sixteen rows make, in the order of the lanes.

        A gate's lane activates the pair in the upper eight rows, and its up's lane the lower one.
        """
        row, (other, result) = self.lane // 4, (T.alloc_local((1,), "float32") for _ in range(2))
        is_gate = row % 2 == 0
        shuffles.butterfly(other[0], T.Select(is_gate, lower, upper), 4)
        pair = T.Select(is_gate, upper, other[0]), T.Select(is_gate, other[0], lower)
        value = mixed(in_registers(pair, "float32").__getitem__, self.product.spec)
        shuffles.from_lane(result[0], value, (row % 4 * 2 + row // 4) * 4 + self.lane % 4)
        return result[0]
