"""The epilogue of two weights in blocks. A warpgroup has an MMA tile of each, for one of y."""

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.epilogue import Epilogue
from tuner.schedules.cuda.collective.broadcast import BroadcastOperands
from tuner.schedules.cuda.collective.epilogue import ThreadEpilogue


class _Pairs(BroadcastOperands):
    """A row of `values` is a column of y, and so two columns of the product."""

    def __init__(self, thread: ThreadEpilogue, values: Buffer, sums: Buffer, lane: Expr) -> None:
        super().__init__(thread, values, True, lane, lambda index: index)
        self._sums = sums

    def _row(self, mma_tile: Expr, i: Expr) -> Expr:
        return 2 * super()._row(mma_tile, i)

    def _accumulators(self, mma_tile: int, first: Expr) -> list[Expr]:
        return [self._sums[part, first] for part in range(2)]


class GatedOperands(BroadcastOperands):
    """To a store, it is one MMA tile of finished values. Columns count those of y."""

    def __init__(self, thread: ThreadEpilogue, sums: Buffer, lane: Expr) -> None:
        values = T.alloc_local((1, int(sums.shape[1])), "float32")
        plain = ThreadEpilogue(Epilogue((), thread.epilogue.out_dtype), {})
        super().__init__(plain, values, True, lane, lambda index: index)
        self._joined = _Pairs(thread, values, sums, lane)

    def fetch(self, row: Expr, column: Expr, warp: Expr) -> None:
        self._joined.fetch(row, column, warp)

    def fetch_elements(self, mma_tile: int, first: int, groups: int) -> None:
        self._joined.fetch_elements(mma_tile, first, groups)

    def finish(self, mma_tile: int, g: Expr) -> Buffer:
        return self._joined.finish(mma_tile, g)
