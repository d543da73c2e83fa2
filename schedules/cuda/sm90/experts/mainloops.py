"""The GEMM's main loops on one expert's weight.

A share of w starts at a group, and at a row for each of the block's MMA tiles.
"""

from collections.abc import Sequence

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.gemm.options import BLOCK
from tuner.ops.moe.options import ExpertsSpec
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import wgmma
from tuner.schedules.cuda.ptx.memory import address
from tuner.schedules.cuda.sm90.experts.config import ExpertsConfig
from tuner.schedules.cuda.sm90.experts.operands import Product
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Share
from tuner.schedules.cuda.sm90.gemm.mainloop.block_scales import StagedScales
from tuner.schedules.cuda.sm90.gemm.mainloop.boxed import Boxes
from tuner.schedules.cuda.sm90.gemm.mainloop.dense import DenseMainloop
from tuner.schedules.cuda.sm90.gemm.mainloop.lowbit import LowBitMainloop
from tuner.schedules.cuda.sm90.gemm.mainloop.packed import PackedMainloop
from tuner.schedules.cuda.sm90.gemm.mainloop.sparse import SparseMainloop
from tuner.schedules.cuda.sm90.gemm.operands import Operands


class ExpertMainloop(DenseMainloop):
    transposed = False

    def w_boxes(self, w: Share, step: Expr) -> Boxes:
        (group, rows), own = w.first, w.multicast.own * (wgmma.ROWS // w.multicast.count)
        for mma_tile, row in enumerate(rows):
            first = self.w_first + mma_tile * wgmma.ROWS + own
            box = self.loaded.ptr_to([self.pipeline.stage, first, 0])
            down, across = (row, step * self.stride)[:: -1 if self.transposed else 1]
            yield w.source, box, (group, down + own, across)


class _Transposed(ExpertMainloop):
    """An MMA tile has a row of 128 bytes for each of its columns of K, and wgmma turns it."""

    transposed = True

    def issue(self, acc: Buffer, tiles: list[Expr], add: Expr, first_mma_tile: Expr = 0) -> None:
        count, kind = int(acc.shape[1]), self.ptx_type
        name = f"wgmma.mma_async.sync.aligned.m{wgmma.ROWS}n{2 * count}k16.f32.{kind}.{kind}"
        wgmma.begin()
        for part in range(wgmma.STEPS):
            for mma_tile in range(int(acc.shape[0])):
                a = wgmma.advanced(tiles[0], (mma_tile * wgmma.ROWS + part * 16) * ROW_BYTES)
                b = wgmma.advanced(tiles[1], part * wgmma.STEP_BYTES)
                sums = [acc[mma_tile, at] for at in range(count)]
                T.evaluate(T.ptx[name](*sums, a, b, part > 0 or add, 1, 1, 1, 0))
        wgmma.commit()


class _Packed(PackedMainloop):
    def _address(self, w: Share, mma_tile: int, step: Expr, byte: Expr) -> Expr:
        (group, rows), (count, blocks, steps, _) = w.first, w.source.shape
        block = T.min(group, count - 1) * blocks + T.min(rows[mma_tile] // wgmma.ROWS, blocks - 1)
        offset = (T.cast(block, "int64") * steps + step) * self.nbytes + byte
        return T.reinterpret("handle", T.reinterpret("int64", w.source.data) + offset)


class _LowBit(LowBitMainloop, _Packed):
    pass


class _Sparse(SparseMainloop, _Packed):
    pass


def mainloop_for(spec: ExpertsSpec) -> type[ExpertMainloop | _LowBit | _Sparse]:
    if spec.packed:
        return _LowBit if spec.low_bit else _Sparse
    return _Transposed if spec.transposed else ExpertMainloop


class ExpertScales(StagedScales):
    """A gate and its up are in different blocks, so each MMA tile has a scale of its own."""

    def __init__(
        self, pool: SMEMPool, config: ExpertsConfig, io: Operands, warp: Expr, lane: Expr
    ) -> None:
        super().__init__(pool, config, io, lane)
        self.warp = warp

    def copy_x(self, stage: Expr, at: Expr, product: Product, row: Expr, step: Expr) -> None:
        assert product.x_scale
        self._copy(stage, at, address(product.x_scale, row, step))

    def copy_w(
        self, stage: Expr, product: Product, w: tuple[Expr, Sequence[Expr]], step: Expr
    ) -> None:
        """A lane for each MMA tile copies its scale."""
        (group, rows), lane = w, self.lane
        row = rows[0]
        for mma_tile, own in [*enumerate(rows)][1:]:
            row = T.Select(lane == mma_tile, own, row)
        with T.If(lane < len(rows)), T.Then():
            self._copy(stage, self.tile_m + lane, product.w_scale_at(group, row, step * BLOCK))

    def read(self, stage: Expr, place: Expr, mma_tile: int) -> None:
        """The second MMA tile has the same rows of x."""
        if not mma_tile:
            super().read(stage, place, mma_tile)
        own = self.staged.ptr_to([stage, self.tile_m + self.warp // 4 * 2 + mma_tile])
        T.evaluate(T.ptx.ld.shared.f32(self.w, own))
