"""The scales of block-scaled fp8, which travel through the pipeline beside their stage.

A stage is one block of K. It needs a scale for each row of x's tile, and one or two for w's. Warps
of their own copy them with cp.async, which unlike TMA takes any strides and any M.
"""

import math

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.gemm.options import BLOCK
from tuner.schedules.cuda.collective.pipeline import Pipeline
from tuner.schedules.cuda.ptx import wgmma
from tuner.schedules.cuda.ptx.memory import address
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig
from tuner.schedules.cuda.sm90.gemm.operands import Operands


@T.meta_class
class BlockScales:
    """The copying `warps` take the stages round-robin. There must be no more warps than stages."""

    def __init__(self, pool: SMEMPool, config: MainloopConfig, io: Operands, warps: int) -> None:
        self.tile_m, self.io, self.warps = config.tile_m, io, warps
        self.staged = pool.alloc((config.stages, self.tile_m + 4), "float32", align=16)
        self.countdown = T.local_scalar("int32")

    @T.inline
    def start(self, warp: Expr) -> None:
        self.countdown = warp

    @T.inline
    def produce(
        self, pipeline: Pipeline, row: Expr, column: Expr, first: Expr, steps: Expr, lane: Expr
    ) -> None:
        """Copy, as a whole warp, the scales of a tile's `steps` k-tiles from `first` on."""
        x_scale, w_scale = T.meta_var([self.io.given[f"{side}_scale"] for side in "xw"])
        for step in T.serial(first, first + steps, unroll=False):
            if self.countdown == 0:
                pipeline.wait_empty()
                stage, w_row = T.meta_var((pipeline.stage, column // BLOCK + lane))
                for i in T.unroll(-(-self.tile_m // 32)):
                    if i * 32 + lane < self.tile_m:
                        self._copy(stage, i * 32 + lane, x_scale, row + i * 32 + lane, step)
                if lane < 2:
                    self._copy(stage, self.tile_m + lane, w_scale, w_row, step)
                T.ptx.cp.async_.mbarrier.arrive.noinc.shared.b64(pipeline.barrier())
                self.countdown = self.warps
            self.countdown = self.countdown - 1
            pipeline.advance()

    @T.inline
    def _copy(self, stage: Expr, at: Expr, scales: Buffer, row: Expr, step: Expr) -> None:
        source = T.meta_var(address(scales, T.min(row, scales.shape[0] - 1), step))
        T.ptx["cp.async.ca.shared.global"](self.staged.ptr_to([stage, at]), source, 4)

    @T.inline
    def drain(self) -> None:
        """The warp must not exit with copies in flight."""
        T.ptx.cp.async_.wait_all()

    @T.inline
    def read_pair(self, values: Buffer, first: Expr, stage: Expr, at: Expr) -> None:
        T.ptx.ld.shared.v2.f32(values[first], values[first + 1], self.staged.ptr_to([stage, at]))


@T.meta_class
class RowFactors:
    """A consumer's scale factors when x spans the accumulators' rows, from `first_row` on.

    The tile's columns start at `column`, and may reach into a second block of w.
    """

    def __init__(self, scales: BlockScales, tile_n: int, first_row: Expr, column: Expr) -> None:
        self.scales, self.first_row, self.column = scales, first_row, column
        self.grain = math.gcd(tile_n, BLOCK)  # columns that never straddle two blocks
        self.straddles = self.grain != tile_n
        self.x, self.w = T.alloc_local((2,), "float32"), T.alloc_local((2,), "float32")

    @T.inline
    def read(self, stage: Expr, mma_tile: Expr) -> None:
        for half in T.unroll(2):
            at = T.meta_var(self.first_row + mma_tile * wgmma.ROWS + half * 8)
            T.ptx.ld.shared.f32(self.x[half], self.scales.staged.ptr_to([stage, at]))
        self.scales.read_pair(self.w, 0, stage, self.scales.tile_m)

    def factor(self, index: Expr) -> Expr:
        x, offset = self.x[index // 2 % 2], index * 2 // self.grain * self.grain
        if not self.straddles:
            return x * self.w[0]
        return T.Select(self.column % BLOCK + offset < BLOCK, x * self.w[0], x * self.w[1])


@T.meta_class
class ColumnFactors:
    """A consumer's scale factors when x spans the columns. w's tile lies in one block."""

    def __init__(self, scales: BlockScales, lane: Expr) -> None:
        self.scales, self.lane = scales, lane
        self.x = T.alloc_local((scales.tile_m // 4,), "float32")
        self.w = T.alloc_local((2,), "float32")

    @T.inline
    def read(self, stage: Expr, mma_tile: Expr) -> None:
        for g in T.unroll(self.scales.tile_m // 8):
            self.scales.read_pair(self.x, 2 * g, stage, g * 8 + self.lane % 4 * 2)
        self.scales.read_pair(self.w, 0, stage, self.scales.tile_m)

    def factor(self, index: Expr) -> Expr:
        return self.x[index // 4 * 2 + index % 2] * self.w[0]


Factors = RowFactors | ColumnFactors
