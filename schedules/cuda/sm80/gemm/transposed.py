"""A 16-bit w that is stored as [K, N]. `ldmatrix` transposes it."""

from functools import partial

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx.arithmetic import in_registers, opaque
from tuner.schedules.cuda.sm80.gemm.stages import Copy, copy_chunk
from tuner.schedules.cuda.sm80.gemm.tile import Tile
from tuner.schedules.cuda.sm80.gemm.weights import Weights
from tuner.schedules.cuda.sm80.panels import CHUNKS, Panels, at_byte, swizzled

_SIDE = ROW_BYTES // 2  # a panel has a row for each k of a k-tile, with so many of w's rows


class TransposedWeights(Weights):
    slices = _SIDE // 16

    def __init__(self, tile: Tile, first_byte: int) -> None:
        super().__init__(tile)
        self._panels = Panels(first_byte, _SIDE, tile.config.tile_n // _SIDE)
        self.staged, self.end, self._k = self, self._panels.end, tile.thread // CHUNKS
        rows = range(0, tile.config.tile_n, _SIDE)
        starts = (tile.w_start(row + tile.thread % CHUNKS * 8) for row in rows)
        self._starts = in_registers([T.reinterpret("int64", own) for own in starts], "int64")
        self._own_copy = opaque(swizzled(self._k, tile.thread % CHUNKS))
        chunk = tile.w_top % _SIDE // 8 + tile.lane // 8 % 2
        own = swizzled(tile.lane // 16 * 8 + tile.lane % 8, chunk)
        self._own = opaque(at_byte(own, tile.w_top // _SIDE * _SIDE * ROW_BYTES))

    def copies(self, stage: Expr, step: Expr, is_wanted: Expr) -> list[Copy]:
        found: list[Copy] = []
        for top in range(0, _SIDE, self.tile.config.threads // CHUNKS):
            k = step * _SIDE + top + self._k
            is_inside = T.And(is_wanted, 2 * k < self.tile.row_bytes)
            offset = T.cast(T.Select(is_inside, k, 0), "int64") * self.tile.w_pitch
            for panel, start in enumerate(self._starts):
                to = self._panels.place(stage, panel, top, self._own_copy)
                found.append(partial(copy_chunk, to, start + offset, is_inside, None))
        return found

    def read(self, stage: Expr, part: int, w_tile: int) -> None:
        into = self.fragment(part, w_tile)
        self._panels.read(into, stage, 16 * part, self._own, 2 * w_tile, transposed=True)
