"""ggml's codes to fp32, as a thread of wgmma needs them: two columns of each eight.

It has no PTX, so that a CPU can check it. Its values are ggml's to the last bit.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.quant_gemv import decode
from tuner.ops.weights.ggml.formats import Bits, Format

_INTEGER_BASE = 0x4B000000  # 2^23, whose last place is worth 1


@dataclass(frozen=True)
class Row:
    """A thread's view of one step of a row of w."""

    format: Format
    words: decode.Words
    pairs: Callable[[int], Expr]  # the thread's two of the eight bytes from a word on, as an int32
    place: Expr  # of the thread's pair among the four
    merged: Callable[[Expr, int, Expr], Expr]  # `a & b ^ c`, which a GPU does in one instruction

    def group(self, first: int, count: int) -> list[Expr]:
        """The thread's values among some columns that share a scale."""
        format = self.format
        scale = decode.scale_at(format, self.words, first)
        codes = [code for at in range(first, first + count, 8) for code in self._codes(at)]
        if format.dmin_at is None:
            return [code * scale for code in codes]
        offset = decode.offset_at(format, self.words, first)
        return [code * scale + offset for code in codes]

    def _codes(self, column: int) -> list[Expr]:
        """A code stays at its bit of 2^23's fraction, and one exact FMA takes both away."""
        codes, (first, *others) = self.format.codes, self.format.codes.parts
        pair, at = self._part(first, column)
        if others:
            pair, at = pair >> at & _in_both(first.width), 0
        for part in others:
            bits, bit = self._part(part, column)
            moved = bits >> bit - part.to if bit >= part.to else bits << part.to - bit
            pair = self.merged(moved, _in_both(part.width) << part.to, pair)
        mask, base = 2**codes.bits - 1, _INTEGER_BASE
        return [
            T.reinterpret("float32", self.merged(pair, mask << bit, base | codes.flip << bit))
            * T.float32(2.0**-bit)
            - T.float32(2.0 ** (23 - bit) + codes.zero)
            for bit in (at, at + 8)
        ]

    def _part(self, part: Bits, column: int) -> tuple[Expr, int]:
        """Two bytes with a part of the thread's two codes, and the bit where it starts in each."""
        block, index = divmod(column, self.format.size)
        byte, bit = part.place(index, self.format.size)
        byte += self.format.moved(block, part.at) - part.at
        if part.run > 1:
            return self.pairs(byte // 4), bit
        neighbours = self.words(byte // 4) >> byte % 4 * 8 + 2 * self.place & 3
        return neighbours * 0x81, 0


def _in_both(width: int) -> int:
    return (1 << width) - 1 << 8 | (1 << width) - 1
