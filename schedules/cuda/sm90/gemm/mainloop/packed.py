"""Loading a w that is packed in contiguous blocks, one for each MMA tile and k-tile."""

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.ptx import tma, wgmma
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Mainloop, Share, Source
from tuner.schedules.cuda.sm90.gemm.operands import Operands


def block_address(
    io: Operands, parts: Source, first: Expr, mma_tile: int, step: Expr, nbytes: int, byte: Expr = 0
) -> Expr:
    """In the tile from row `first`. A block past w's end repeats the last, and is never stored."""

    def in_part(at: int, row: Expr) -> Expr:
        part = parts[at]
        blocks = T.cast(T.min(row // wgmma.ROWS, part.shape[0] - 1), "int64")
        offset = (blocks * part.shape[1] + step) * nbytes + byte
        return T.reinterpret("handle", T.reinterpret("int64", part.data) + offset)

    if io.spec.w_parts == 2:  # the tile's MMA tiles take turns between them
        return in_part(mma_tile % 2, first // 2 + mma_tile // 2 * wgmma.ROWS)
    row = first + mma_tile * wgmma.ROWS
    return io.stack.address(row, in_part) if io.spec.stack else in_part(0, row)


class PackedMainloop(Mainloop):
    def __init__(self, pool: SMEMPool, config: MainloopConfig, io: Operands, nbytes: int) -> None:
        """`nbytes` are those of a block."""
        super().__init__(config, io)
        self.io, self.nbytes, self.mma_tiles = io, nbytes, config.tile_n // wgmma.ROWS
        self.w = pool.alloc((config.stages, self.mma_tiles, nbytes), "uint8", align=128)

    def _address(self, w: Share, mma_tile: int, step: Expr, byte: Expr) -> Expr:
        return block_address(self.io, w.source, w.first, mma_tile, step, self.nbytes, byte)

    def prefetch_w(self, w: Share, first: Expr, steps: Expr) -> None:
        nbytes = steps * (self.nbytes // w.multicast.count)
        for mma_tile in range(self.mma_tiles):
            tma.prefetch_bytes(self._address(w, mma_tile, first, w.multicast.own * nbytes), nbytes)

    def load_w(self, w: Share, step: Expr, policy: Expr | None) -> None:
        nbytes, pipeline = self.nbytes // w.multicast.count, self.pipeline
        for mma_tile in range(self.mma_tiles):
            to = self.w.ptr_to([pipeline.stage, mma_tile, w.multicast.own * nbytes])
            source = self._address(w, mma_tile, step, w.multicast.own * nbytes)
            tma.load_bytes(to, source, nbytes, pipeline.barrier(), w.multicast.mask, policy)
