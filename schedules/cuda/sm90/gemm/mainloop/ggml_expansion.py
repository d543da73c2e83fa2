"""ggml's codes to fp32, as a thread of wgmma needs them: two columns of each eight.

It has no PTX, so that a CPU can check it. Its values are ggml's to the last bit, though they may be
shrunk by a power of two.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.quant_gemv import decode
from tuner.ops.tir.expressions import as_float
from tuner.ops.weights.ggml.formats import Bits, Format, Numbers

_INTEGER_BASE = 0x4B000000  # 2^23, whose last place is worth 1
_BYTE_BASE = 0x43000000  # 128, whose third byte counts in ones
_LEAST = 2.0**-149  # what the last place of a subnormal is worth


@dataclass(frozen=True)
class Row:
    """A thread's view of one step of a row of w."""

    format: Format
    words: decode.Words
    pairs: Callable[[int], Expr]  # the thread's two of the eight bytes from a word on, as an int32
    place: Expr  # of the thread's pair among the four
    merged: Callable[[Expr, int, Expr], Expr]  # `a & b ^ c`, which a GPU does in one instruction
    permuted: Callable[[int, Expr, int], Expr]  # likewise PTX's `prmt`
    shrunk_by: float  # `w_factor`; unless it is 1, codes are read as subnormals

    def group(self, first: int, count: int) -> list[Expr]:
        """The thread's values among some columns that share a scale."""
        format, zero = self.format, self.format.codes.zero
        codes = [code for at in range(first, first + count, 8) for code in self._codes(at)]
        scale = cache(partial(self._factor, first, format.d_at, format.scales))
        offset = None
        if format.dmin_at is not None:
            sign = -1 if format.mins else 1
            offset = self._factor(first, format.dmin_at, format.mins, sign * self.shrunk_by)
        if self.shrunk_by == 1:  # one exact FMA takes away both the base and the code's place
            values = [
                (code * (1 / unit) - (2.0**23 / unit + zero)) * scale(1) for code, unit in codes
            ]
        else:
            values = [code * scale(self.shrunk_by / _LEAST / unit) for code, unit in codes]
            offset = scale(-zero * self.shrunk_by) if zero else offset
        return values if offset is None else [value + offset for value in values]

    def _factor(self, column: int, at: int, numbers: Numbers | None, times: float) -> Expr:
        factor = decode.block_factor(self.format, self.words, column, at) * T.float32(times)
        if numbers is None:
            return factor
        word, byte = decode.number_word(self.format, self.words, numbers, column)
        if numbers.flip:
            return factor * as_float(decode.signed_byte(word, byte))
        above = T.reinterpret("float32", self.permuted(_BYTE_BASE, word, 0x3400 | byte << 8))
        return above * factor + factor * T.float32(-128 - numbers.zero)

    def _codes(self, column: int) -> list[tuple[Expr, int]]:
        """Two floats, each with a code in its fraction, and how many last places a 1 there is."""
        codes, (first, *others) = self.format.codes, self.format.codes.parts
        pair, at = self._part(first, column)
        if others:
            pair, at = pair >> at & _in_both(first.width), 0
        for part in others:
            bits, bit = self._part(part, column)
            moved = bits >> bit - part.to if bit >= part.to else bits << part.to - bit
            pair = self.merged(moved, _in_both(part.width) << part.to, pair)
        mask, base = 2**codes.bits - 1, _INTEGER_BASE * (self.shrunk_by == 1)
        bits = {
            2**bit: self.merged(pair, mask << bit, base | codes.flip << bit) for bit in (at, at + 8)
        }
        return [(T.reinterpret("float32", own), unit) for unit, own in bits.items()]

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
