"""A w in one of ggml's formats. Each warp copies its own panels, as they lie, and expands them."""

from functools import partial

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.weights.ggml.formats import PANEL
from tuner.schedules.cuda.ptx.arithmetic import in_registers
from tuner.schedules.cuda.sm80.gemm.stages import Copy, copy_chunk
from tuner.schedules.cuda.sm80.gemm.tile import Tile
from tuner.schedules.cuda.sm80.gemm.weights import Weights
from tuner.schedules.cuda.sm80.panels import CHUNK, at_byte
from tuner.schedules.cuda.sm90.gemm.base import traits_for
from tuner.schedules.cuda.sm90.gemm.mainloop.ggml_reader import PanelReader


class GgmlWeights(Weights):
    def __init__(self, tile: Tile, first_byte: int) -> None:
        super().__init__(tile)
        assert tile.spec.ggml
        traits = traits_for(tile.spec)
        self._nbytes, self._step_bytes = PANEL * traits.w_bytes, PANEL * 4 * tile.spec.ggml.words
        self.slices, self.staged = traits.loaded_bytes // 32, self
        self.end = first_byte + tile.config.tile_n * traits.w_bytes
        self._first = first_byte + tile.w_top * traits.w_bytes
        starts = (tile.w_start(tile.w_top + PANEL * at) for at in range(tile.config.w_tiles))
        self._starts = in_registers([T.reinterpret("int64", own) for own in starts], "int64")
        self._readers: dict[int, PanelReader] = {}

    def copies(self, stage: Expr, step: Expr, is_wanted: Expr) -> list[Copy]:
        """Beyond K a panel has zeros, which stand for 0."""
        found: list[Copy] = []
        for byte in range(0, self._nbytes, 32 * CHUNK):
            own = byte + self.tile.lane * CHUNK
            is_own = own < self._nbytes if self._nbytes - byte < 32 * CHUNK else None
            within = step * self._nbytes + own
            is_inside = T.And(is_wanted, within < self.tile.w_steps * self._step_bytes)
            offset = T.cast(T.Select(is_inside, within, 0), "int64")
            for panel, start in enumerate(self._starts):
                to = at_byte(stage, self._first + panel * self._nbytes + own)
                found.append(partial(copy_chunk, to, start + offset, is_inside, is_own))
        return found

    def read(self, stage: Expr, part: int, w_tile: int) -> None:
        if part <= 1:  # the first slice is read in the iteration before, whose words are gone
            own_row = at_byte(stage, self._first + w_tile * self._nbytes + self.tile.lane // 4 * 4)
            (own_row,) = in_registers([own_row], "uint32")
            self._readers[w_tile] = PanelReader(self.tile.spec, own_row, self.tile.lane % 4)
        for at, register in enumerate(self._readers[w_tile].fragments(16 * part, 16)):
            T.buffer_store(self._fragments, register, [part % 2, w_tile, at])
