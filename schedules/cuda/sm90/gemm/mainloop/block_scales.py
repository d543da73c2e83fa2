"""The scales of block-scaled fp8, which travel through the ring beside their stage.

A stage is one block of K. It needs a scale for each row of x's tile, and one or two for w's. Warps
of their own copy them with cp.async, which unlike TMA takes any strides and any M.
"""

import math
from typing import Any

from tvm.script import tirx as T

from tuner.ops.gemm.options import BLOCK
from tuner.schedules.cuda.ptx import wgmma
from tuner.schedules.cuda.ptx.memory import address
from tuner.schedules.cuda.sm90.gemm.operands import Operands


@T.meta_class
class BlockScales:
    """The `warps` that copy take the stages in turn; there must be no more of them than stages."""

    def __init__(self, pool: Any, config: Any, operands: Operands, warps: int) -> None:
        self.tile_m, self.operands, self.warps = config.tile_m, operands, warps
        self.staged = pool.alloc((config.stages, self.tile_m + 4), "float32", align=16)
        self.until_turn = T.local_scalar("int32")

    @T.inline
    def start(self, warp: Any) -> None:
        self.until_turn = warp

    @T.inline
    def produce(
        self, pipeline: Any, row: Any, column: Any, first: Any, steps: Any, lane: Any
    ) -> None:
        """A whole warp, for the tile at `row` and `column`, from step `first` on."""
        x_scale, w_scale = T.meta_var([self.operands.given[f"{side}_scale"] for side in "xw"])
        for step in T.serial(first, first + steps, unroll=False):
            if self.until_turn == 0:
                pipeline.wait_empty()
                for i in T.unroll(-(-self.tile_m // 32)):
                    if i * 32 + lane < self.tile_m:
                        self._copy(
                            pipeline.stage, i * 32 + lane, x_scale, row + i * 32 + lane, step
                        )
                if lane < 2:
                    self._copy(
                        pipeline.stage, self.tile_m + lane, w_scale, column // BLOCK + lane, step
                    )
                T.ptx.cp.async_.mbarrier.arrive.noinc.shared.b64(pipeline.barrier())
                self.until_turn = self.warps
            self.until_turn = self.until_turn - 1
            pipeline.advance()

    @T.inline
    def _copy(self, stage: Any, at: Any, scales: Any, row: Any, step: Any) -> None:
        source = T.meta_var(address(scales, T.min(row, scales.shape[0] - 1), step))
        T.ptx["cp.async.ca.shared.global"](self.staged.ptr_to([stage, at]), source, 4)

    @T.inline
    def drain(self) -> None:
        """The warp must not exit with copies in flight."""
        T.ptx.cp.async_.wait_all()

    @T.inline
    def read_pair(self, values: Any, first: Any, stage: Any, at: Any) -> None:
        T.ptx.ld.shared.v2.f32(values[first], values[first + 1], self.staged.ptr_to([stage, at]))


@T.meta_class
class RowFactors:
    """A consumer's factors where x gives the sums their rows, from `first_row` of the tile on.

    The tile's columns start at `column`, and may reach into a second block of w.
    """

    def __init__(self, scales: BlockScales, tile_n: int, first_row: Any, column: Any) -> None:
        self.scales, self.first_row, self.column = scales, first_row, column
        self.grain = math.gcd(tile_n, BLOCK)  # columns that never straddle two blocks
        self.straddles = self.grain != tile_n
        self.x, self.w = T.alloc_local((2,), "float32"), T.alloc_local((2,), "float32")

    @T.inline
    def read(self, stage: Any, mma_tile: Any) -> None:
        for half in T.unroll(2):
            at = T.meta_var(self.first_row + mma_tile * wgmma.ROWS + half * 8)
            T.ptx.ld.shared.f32(self.x[half], self.scales.staged.ptr_to([stage, at]))
        self.scales.read_pair(self.w, 0, stage, self.scales.tile_m)

    def factor(self, index: Any) -> Any:
        x, offset = self.x[index // 2 % 2], index * 2 // self.grain * self.grain
        if not self.straddles:
            return x * self.w[0]
        return T.Select(self.column % BLOCK + offset < BLOCK, x * self.w[0], x * self.w[1])


@T.meta_class
class ColumnFactors:
    """A consumer's factors where x gives the sums their columns, and w's tile is in one block."""

    def __init__(self, scales: BlockScales, lane: Any) -> None:
        self.scales, self.lane = scales, lane
        self.x = T.alloc_local((scales.tile_m // 4,), "float32")
        self.w = T.alloc_local((2,), "float32")

    @T.inline
    def read(self, stage: Any, mma_tile: Any) -> None:
        for g in T.unroll(self.scales.tile_m // 8):
            self.scales.read_pair(self.x, 2 * g, stage, g * 8 + self.lane % 4 * 2)
        self.scales.read_pair(self.w, 0, stage, self.scales.tile_m)

    def factor(self, index: Any) -> Any:
        return self.x[index // 4 * 2 + index % 2] * self.w[0]
