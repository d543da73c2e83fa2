"""A tile's scales and bias, fetched before its main loop and applied after it."""

from typing import Any

from tvm.script import tirx as T

from tuner.schedules.cuda.ptx import arithmetic, wgmma
from tuner.schedules.cuda.ptx.memory import Operands


@T.meta_class
class TileVectors:
    """Each lane keeps the values for its own rows of sums; the warp shares the columns'."""

    def __init__(self, io: Operands, acc: Any, transposed: bool, lane: Any) -> None:
        self.io, self.spec, self.lane, self.transposed = io, io.spec, lane, transposed
        self.out_bytes = io.traits.out_bytes
        of_x = ["x_scale"] * io.spec.scales_result("x")
        of_w = ["w_scale"] * io.spec.scales_result("w") + ["bias"] * io.spec.bias
        self.by_row, self.by_column = (of_w, of_x) if transposed else (of_x, of_w)
        self.rows = T.alloc_local((2, int(acc.shape[0]) * 2), "uint32")
        self.columns = T.alloc_local((2, -(-int(acc.shape[1]) // 16)), "uint32")

    def fetch(self, row: Any, column: Any, warp: Any) -> None:
        """For the warpgroup whose part of y starts there."""
        row, column = (column, row) if self.transposed else (row, column)
        for at, name in enumerate(self.by_row):
            with T.unroll(self.rows.shape[1]) as i:
                own = row + i // 2 * wgmma.ROWS + warp % 4 * 16 + i % 2 * 8 + self.lane // 4
                arithmetic.fetch(self.rows[at, i], getattr(self.io, name), own)
        for at, name in enumerate(self.by_column):
            with T.unroll(self.columns.shape[1]) as i:
                arithmetic.fetch(
                    self.columns[at, i], getattr(self.io, name), column + i * 32 + self.lane
                )

    @T.inline
    def apply(self, words: Any, acc: Any, mma_tile: Any, g: Any) -> None:
        """Finish the lane's four sums of one group of eight columns."""
        gathered = T.alloc_local((2,), "uint32")
        for j in T.unroll(2):
            holder = T.meta_var(T.cast(g % 4 * 8 + self.lane % 4 * 2 + j, "uint32"))
            for at in T.unroll(len(self.by_column)):
                spread = T.meta_var(self.columns[at, g // 4])
                T.ptx.shfl_sync.idx.b32(
                    gathered[at], spread, holder, T.uint32(31), T.uint32(2**32 - 1)
                )
            for i in T.unroll(2):
                total = T.meta_var(acc[mma_tile, 4 * g + 2 * i + j])
                arithmetic.finish(
                    words[2 * i + j], self.spec, total, *self._values(gathered, 2 * mma_tile + i)
                )

    def _values(self, gathered: Any, row: Any) -> list[Any]:
        found = {name: self.rows[at, row] for at, name in enumerate(self.by_row)}
        found |= {name: gathered[at] for at, name in enumerate(self.by_column)}
        return [found.get(name) for name in ("x_scale", "w_scale", "bias")]
