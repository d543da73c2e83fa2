"""The scales of block-scaled fp8, on their way to the threads that promote partial accumulators.

A stage is one block of K. It needs a scale for each row of x's tile, and one or two for w's. They
are read one at a time, which unlike TMA takes any strides and any M.
"""

import math

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.gemm.options import BLOCK
from tuner.schedules.cuda.collective.pipeline import Pipeline
from tuner.schedules.cuda.ptx import shuffles, wgmma
from tuner.schedules.cuda.ptx.arithmetic import in_registers
from tuner.schedules.cuda.ptx.memory import address
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig
from tuner.schedules.cuda.sm90.gemm.operands import Operands

RUN = 4  # stages that are unrolled together: one for each of the lanes that share a row


def nearest_scale(scales: Buffer, row: Expr, step: Expr) -> Expr:
    """The address of a scale. Results that lie past the edge are never stored."""
    return address(scales, T.min(row, scales.shape[0] - 1), T.min(step, scales.shape[1] - 1))


@T.meta_class
class FetchedScales:
    """Where x spans the accumulators' rows, each thread loads its own, a whole run ahead.

    The thread's rows start at `row`. The tile's columns may reach into a second block of w.
    """

    def __init__(self, io: Operands, acc: Buffer, row: Expr, column: Expr, lane: Expr) -> None:
        mma_tiles, tile_n = int(acc.shape[0]), 2 * int(acc.shape[1])
        self.column, self.lane = column, lane
        self.grain = math.gcd(tile_n, BLOCK)  # columns that never straddle two blocks
        self.blocks = 1 + (self.grain != tile_n)
        rows = [row + tile * wgmma.ROWS + half * 8 for tile in range(mma_tiles) for half in (0, 1)]
        self.sources = [(io.given["w_scale"], column // BLOCK + at) for at in range(self.blocks)]
        self.sources += [(io.given["x_scale"], own) for own in rows]
        self.coming = T.alloc_local((len(self.sources),), "float32")
        self.products = T.alloc_local((len(rows), self.blocks), "float32")
        self.own = T.alloc_local((2, self.blocks), "float32")
        (self.step,) = in_registers([lane % RUN], "int32")
        self._fetch()

    def _fetch(self) -> None:
        for at, (scales, row) in enumerate(self.sources):
            source = nearest_scale(scales, row, self.step)
            T.evaluate(T.ptx["ld.global.f32"](self.coming[at], source))
        T.buffer_store(self.step.source, self.step + RUN, [0])

    def start_run(self) -> None:
        for row in range(int(self.products.shape[0])):
            for block in range(self.blocks):
                product = self.coming[self.blocks + row] * self.coming[block]
                T.buffer_store(self.products, product, [row, block])
        self._fetch()

    def read(self, stage: Expr, place: Expr, mma_tile: int) -> None:
        """Take the factors of the stage at this place in its run, from the lane that has them."""
        for half in range(2):
            for block in range(self.blocks):
                held = self.products[2 * mma_tile + half, block]
                shuffles.from_lane(self.own[half, block], held, self.lane // RUN * RUN + place)

    def factor(self, index: Expr) -> Expr:
        half, offset = index // 2 % 2, index * 2 // self.grain * self.grain
        if self.blocks == 1:
            return self.own[half, 0]
        return T.Select(self.column % BLOCK + offset < BLOCK, self.own[half, 0], self.own[half, 1])


@T.meta_class
class StagedScales:
    """Where x spans the columns, a thread needs many, so a warp copies them beside each stage.

    w's tile lies in one block.
    """

    def __init__(self, pool: SMEMPool, config: MainloopConfig, io: Operands, lane: Expr) -> None:
        self.tile_m, self.io, self.lane = config.tile_m, io, lane
        self.staged = pool.alloc((config.stages, self.tile_m + 4), "float32", align=16)
        self.x, self.w = T.alloc_local((self.tile_m // 4,), "float32"), T.local_scalar("float32")

    @T.inline
    def produce(
        self, pipeline: Pipeline, row: Expr, column: Expr, first: Expr, steps: Expr
    ) -> None:
        """Copy, as a whole warp, the scales of a tile's `steps` k-tiles from `first` on."""
        x_scale, w_scale = T.meta_var([self.io.given[f"{side}_scale"] for side in "xw"])
        for step in T.serial(first, first + steps, unroll=False):
            pipeline.wait_empty()
            for i in T.unroll(-(-self.tile_m // 32)):
                own = T.meta_var(i * 32 + self.lane)
                if own < self.tile_m:
                    self._copy(pipeline.stage, own, nearest_scale(x_scale, row + own, step))
            if self.lane == 0:
                self._copy(
                    pipeline.stage, self.tile_m, nearest_scale(w_scale, column // BLOCK, step)
                )
            T.ptx.cp.async_.mbarrier.arrive.noinc.shared.b64(pipeline.barrier())
            pipeline.advance()
        T.ptx.cp.async_.wait_all()  # the warp must not exit with copies in flight

    def _copy(self, stage: Expr, at: Expr, source: Expr) -> None:
        T.evaluate(T.ptx["cp.async.ca.shared.global"](self.staged.ptr_to([stage, at]), source, 4))

    def start_run(self) -> None:
        """Nothing is fetched ahead."""

    @T.inline
    def read(self, stage: Expr, place: Expr, mma_tile: int) -> None:
        for g in T.unroll(self.tile_m // 8):
            pair = T.meta_var(self.staged.ptr_to([stage, g * 8 + self.lane % 4 * 2]))
            T.ptx.ld.shared.v2.f32(self.x[2 * g], self.x[2 * g + 1], pair)
        T.ptx.ld.shared.f32(self.w, self.staged.ptr_to([stage, self.tile_m]))

    def factor(self, index: Expr) -> Expr:
        return self.x[index // 4 * 2 + index % 2] * self.w


BlockScales = FetchedScales | StagedScales
