"""Each kind of w as mma's first operand. A k-tile is read in slices, into two sets of registers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.weights.lowbit.format import BLOCK_COLUMNS, BLOCK_ROWS, THREADS
from tuner.ops.weights.sparse.format import block_of
from tuner.schedules.cuda.ptx import mma
from tuner.schedules.cuda.ptx.arithmetic import instruction, opaque
from tuner.schedules.cuda.sm80.gemm.stages import Blocks, Rows, Staged
from tuner.schedules.cuda.sm80.gemm.tile import Tile
from tuner.schedules.cuda.sm80.panels import CHUNK, Panels, swizzled
from tuner.schedules.cuda.sm90.gemm.base import STACK_ROWS
from tuner.schedules.cuda.sm90.gemm.mainloop import expansion


def _blocks(tile: Tile, first_byte: int, nbytes: int) -> Blocks:
    starts = [tile.w_start(row) for row in range(0, tile.config.tile_n, BLOCK_ROWS)]
    return Blocks(first_byte, starts, nbytes, tile.config.threads, tile.thread)


class Weights(ABC):
    slices: int  # of a k-tile, each for one mma
    staged: Staged

    def __init__(self, tile: Tile) -> None:
        self.tile, self.dtype = tile, tile.spec.x_dtype
        self._fragments = T.alloc_local((2, tile.config.w_tiles, 4), "uint32")

    def fragment(self, part: int, w_tile: int) -> list[Expr]:
        return [self._fragments[part % 2, w_tile, at] for at in range(4)]

    @abstractmethod
    def read(self, stage: Expr, part: int, w_tile: int) -> None:
        """Fill the fragment of one slice of 16 rows. A k-tile's slices are read in order."""

    def multiply(
        self, acc: Sequence[Expr], part: int, w_tile: int, x: Sequence[Expr], start: Sequence[Expr]
    ) -> None:
        mma.multiply(acc, self.fragment(part, w_tile), x, start, self.dtype)


class DenseWeights(Weights):
    slices = 4
    staged: Rows

    def __init__(self, tile: Tile, first_byte: int) -> None:
        super().__init__(tile)
        panels = Panels(first_byte, tile.config.tile_n, 1)
        together = STACK_ROWS if tile.spec.stack else panels.rows
        self.staged = Rows(
            panels, tile.config.threads, tile.thread, tile.w_start, tile.row_bytes, together
        )
        self._own = opaque(swizzled(tile.w_top + tile.lane % 16, tile.lane // 16))

    def read(self, stage: Expr, part: int, w_tile: int) -> None:
        into = self.fragment(part, w_tile)
        self.staged.panels.read(into, stage, 16 * w_tile, self._own, 2 * part)


class TwoFourWeights(Weights):
    """A slice has two of a block's four strips. A 16-bit type's word of metadata serves both."""

    slices = 2
    staged: Blocks

    def __init__(self, tile: Tile, first_byte: int) -> None:
        super().__init__(tile)
        self._block = block_of(self.dtype)
        self.staged = _blocks(tile, first_byte, self._block.nbytes)
        self._metadata = T.alloc_local((2, tile.config.w_tiles), "uint32")

    def read(self, stage: Expr, part: int, w_tile: int) -> None:
        lane, block, top = self.tile.lane, self._block, self.tile.w_top + 16 * w_tile

        def at(byte: Expr) -> Expr:
            return self.staged.place(stage, top // BLOCK_ROWS, byte)

        row = (2 * part + lane // 16) * BLOCK_ROWS + top % BLOCK_ROWS + lane % 16
        mma.load_matrices(self.fragment(part, w_tile), at(row * CHUNK))
        own = block.metadata_at + (top % BLOCK_ROWS + lane // 4) * block.metadata_bytes
        below, metadata = 8 * block.metadata_bytes, self._metadata[part, w_tile]
        if block.metadata_bytes > 8:  # eight windows of its row, or of the row eight below
            word = own + lane % 2 * below + part * 8 + lane // 2 % 2 * 4
            T.evaluate(T.ptx.ld.shared.b32(metadata, at(word)))
        elif part:
            T.buffer_store(self._metadata, self._metadata[0, w_tile], [1, w_tile])
        else:  # four windows of each of those rows
            places = (at(own + lane % 4 * 2 + byte) for byte in (0, below))
            halves = [instruction("ld.shared.b16", place, dtype="uint32") for place in places]
            T.evaluate(T.ptx.prmt.b32(metadata, *halves, T.uint32(0x5410)))

    def multiply(
        self, acc: Sequence[Expr], part: int, w_tile: int, x: Sequence[Expr], start: Sequence[Expr]
    ) -> None:
        w, metadata = self.fragment(part, w_tile), self._metadata[part, w_tile]
        selector = part * (self._block.metadata_bytes == 8)
        mma.multiply_sparse(acc, w, x, start, metadata, selector, self.dtype)


class LowBitWeights(Weights):
    """A block is in the order of wgmma's registers, which for one warp is that of mma's."""

    slices = BLOCK_COLUMNS // 16
    staged: Blocks

    def __init__(self, tile: Tile, first_byte: int) -> None:
        super().__init__(tile)
        assert tile.spec.low_bit
        self._format = tile.spec.low_bit
        self.staged = _blocks(tile, first_byte, self._format.nbytes)
        self._codes = T.alloc_local((tile.config.w_tiles, 4), "uint32")
        self._numbers = T.alloc_local((tile.config.w_tiles, 2, 2), "uint32")  # scale and zero

    def read(self, stage: Expr, part: int, w_tile: int) -> None:
        format, top = self._format, self.tile.w_top + 16 * w_tile
        own = top % BLOCK_ROWS * 2 + self.tile.lane  # its number in a warpgroup

        def at(byte: Expr) -> Expr:
            return self.staged.place(stage, top // BLOCK_ROWS, byte)

        def of_two_rows(first: int, size: int) -> Expr:
            place = at(first + (group * BLOCK_ROWS + own // 4 * 2) * size)
            return instruction(f"ld.shared.b{16 * size}", place, dtype="uint32")

        vector, first = divmod(4 * part, 4 * format.per_word)
        codes = [self._codes[w_tile, word] for word in range(4)]
        if not first:
            T.evaluate(T.ptx.ld.shared.v4.b32(*codes, at((vector * THREADS + own) * CHUNK)))
        group, within = divmod(16 * part, format.group_size)
        if not within:
            has_factor = format.codes == "nvfp4"
            factor = instruction("ld.shared.f32", at(format.factor_at)) if has_factor else None
            scales = of_two_rows(format.scales_at, format.scale_bytes)
            zeros = of_two_rows(format.zeros_at, 1) if format.zero_points else None
            for row in range(2):
                scale = expansion.scale_of(scales, row, factor, format)
                T.buffer_store(self._numbers, scale, [w_tile, row, 0])
                T.buffer_store(
                    self._numbers, expansion.zero_of(zeros, row, format), [w_tile, row, 1]
                )
        by_fma = expansion.needs_fma(format.dtype, self.tile.device)
        for register, to in enumerate(self.fragment(part, w_tile)):
            word, place = divmod(first + register, format.per_word)
            scale, zero = (self._numbers[w_tile, register % 2, which] for which in range(2))
            expansion.expand(to, codes[word], place * format.bits, scale, zero, format, by_fma)
