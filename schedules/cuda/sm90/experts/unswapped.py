"""Tall groups in block fp8, with x on the accumulators' rows.

A thread then needs two scales of x for each stage, where a swapped tile needs one for every fourth
row. A consumer still has 128 rows of w, but as the columns of each of its MMA tiles.
"""

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.collective.epilogue_store import EpilogueStore
from tuner.schedules.cuda.layouts import Box
from tuner.schedules.cuda.ptx import wgmma
from tuner.schedules.cuda.ptx.arithmetic import instruction
from tuner.schedules.cuda.sm90.experts.epilogue import RaggedStore, Results
from tuner.schedules.cuda.sm90.experts.mainloops import ExpertMainloop, ExpertScales


class UnswappedMainloop(ExpertMainloop):
    def start(self, first_row: Expr) -> None:
        """`first_row` is still the consumer's first of w."""
        wgmma.describe(self.a_descriptor, self.x_box(0))
        wgmma.describe(self.b_descriptor, self.ready.ptr_to([0, self.w_first + first_row, 0]))
        self.order.start(first_row > 0)


class UnswappedScales(ExpertScales):
    def read(self, stage: Expr, place: Expr, mma_tile: int) -> None:
        def staged(at: Expr) -> Expr:
            return instruction("ld.shared.f32", self.staged.ptr_to([stage, at]))

        if not mma_tile:
            self._of_w = [staged(self.tile_m + self.warp // 4 * 2 + half) for half in range(2)]
        row = mma_tile * wgmma.ROWS + self.warp % 4 * 16 + self.lane // 4
        self._factors = T.alloc_local((2, 2), "float32")
        for lower, of_x in enumerate([staged(row), staged(row + 8)]):
            for half, of_w in enumerate(self._of_w):
                T.buffer_store(self._factors, of_x * of_w, [lower, half])

    def factor(self, index: Expr) -> Expr:
        return self._factors[index // 2 % 2, index // 32]


class UnswappedResults(Results):
    swapped = False

    def _linears(self, mma_tile: int, g: Expr) -> list[list[Expr]]:
        """A gate and its up are the halves of an MMA tile's columns."""
        return [self._linear(mma_tile, g + 8 * part) for part in range(self.product.parts)]


class UnswappedStore(RaggedStore, EpilogueStore):
    def _corner(self, mma_tile: int, box: Box, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        return row + mma_tile * wgmma.ROWS + self.warp % 4 * box.rows, column + box.first
