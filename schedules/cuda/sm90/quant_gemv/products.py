"""A warp's products of quantised rows and x, on the int8 tensor cores.

An mma has eight columns, and each group of 32 values needs a sum of its own. So a column is a row
of x and one of `spread` groups: each group's mma gets zeros in the other groups' columns, and one
accumulator then holds them all. However few rows x has, no lane scales a sum of padding.

Lane 4g + t rounds eight values of column g. It holds the accumulators of four rows of w, from 4g
on, for columns 2t and 2t + 1.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.quant_gemv import decode
from tuner.ops.quant_gemv.declaration import part_of
from tuner.ops.quant_gemv.reference import X_GROUP
from tuner.ops.tir.expressions import as_float, size_bits
from tuner.ops.weights.ggml.formats import Format
from tuner.schedules.cuda.ptx import arithmetic, mma
from tuner.schedules.cuda.ptx.arithmetic import in_registers
from tuner.schedules.cuda.ptx.memory import address
from tuner.schedules.cuda.ptx.shuffles import from_lane, warp_reduce


def _mma(acc: Sequence[Expr], a: Sequence[Expr], b: Sequence[Expr]) -> None:
    """Issue an int8 mma over 16 values for each word of b."""
    a, b = in_registers(a, "uint32"), in_registers(b, "uint32")
    mma.multiply(acc, a, b, acc, "int8")


class _Rounded(NamedTuple):
    """Eight columns of quantised x. The last two fields are for this lane's pair of columns."""

    codes: list[Expr]  # a word of each half of a group
    scales: list[Expr]
    acc: list[list[Expr]]  # of each part's codes, times minus the format's zero if it has one


class Products:
    """The accumulators of `tile_m` rows of x, from `row` on, against `tile_n` rows of w."""

    def __init__(
        self, format: Format, dtype: str, tile_m: int, tile_n: int, x: Buffer, row: Expr, lane: Expr
    ) -> None:
        self.format, self.dtype, self.x, self.row, self.lane = format, dtype, x, row, lane
        self.spread, self.groups8 = max(8 // tile_m, 1), -(-tile_m // 8)
        self.mma_tiles = tile_n // 32
        self.words = part_of(format) // 16  # of x, in a part
        self.acc = T.alloc_local((self.mma_tiles, self.groups8, 4, 2), "float32")
        for at in product(*map(range, map(int, self.acc.shape))):
            T.buffer_store(self.acc, T.float32(0), at)
        self._loaded = T.alloc_local((self.groups8, 2, DTYPES[dtype].itemsize), "uint32")

    def load_x(self, first: Expr) -> None:
        """Start loading the groups from this column of x on. Beyond x they are zeros."""
        (m, k), column, count = self.x.shape, self.lane // 4, DTYPES[self.dtype].itemsize
        for group8, half in product(range(self.groups8), range(2)):
            row = self.row + group8 * 8 + column // self.spread
            at = first + column % self.spread * X_GROUP + half * 16 + self.lane % 4 * 4
            for i in range(count):
                T.buffer_store(self._loaded, T.uint32(0), [group8, half, i])
            into = [self._loaded[group8, half, i] for i in range(count)]
            inside = T.And(row < m, at < k)
            load = T.ptx[f"ld.global.v{count}.b32"]
            T.evaluate(load(*into, address(self.x, row, at), pred=inside, preserve_dst=True))

    def round_x(self) -> list[_Rounded]:
        """Quantise what `load_x` loaded last."""
        return [self._round(group8) for group8 in range(self.groups8)]

    def _round(self, group8: int) -> _Rounded:
        per_word = 4 // DTYPES[self.dtype].itemsize
        bits = (
            self._loaded[group8, half, i // per_word] >> T.uint32(i % per_word * 16)
            for half, i in product(range(2), range(4))
        )
        values = in_registers([arithmetic.to_float(each, self.dtype) for each in bits], "float32")
        (largest,) = in_registers([reduce(T.max, map(size_bits, values))], "int32")
        warp_reduce(largest.source, 4, T.max)
        codes = [(decode.x_code(v, largest) & 0xFF) << at % 4 * 8 for at, v in enumerate(values)]
        words = in_registers([reduce(T.bitwise_or, codes[at : at + 4]) for at in (0, 4)], "int32")
        own, *scales = in_registers([decode.x_scale(largest)] * 3, "float32")
        for which, scale in enumerate(scales):
            from_lane(scale, own, (self.lane % 4 * 2 + which) * 4)

        factor = -decode.zero_of(self.format) or int(self.format.dmin_at is not None)
        acc = [in_registers([T.int32(0)] * 4, "uint32") for _ in range(2 // self.words)]
        for part, four in enumerate(acc if factor else ()):
            same = T.uint32(factor % 256 * 0x01010101)
            _mma(four, [same] * 2 * self.words, words[part * self.words :][: self.words])
        return _Rounded(words, scales, acc)

    def add(self, xs: list[_Rounded], word: Callable[..., Expr], first: int, inside: Expr) -> None:
        """Add the groups from column `first` of a stage on; those from `inside` on are not there.

        `word(row, at)` is a word of the stage, counted through its steps.
        """
        format, quarter = self.format, self.lane % 4

        def of_step(row: Expr, column: Expr) -> decode.Words:
            return lambda at: word(row, column // format.step * format.words + at)

        for mma_tile, part in product(range(self.mma_tiles), range(2 // self.words)):
            rows = [mma_tile * 32 + self.lane // 4 * 4 + row for row in range(4)]
            halves = range(part * self.words, (part + 1) * self.words)
            starts = (x.acc[part] if decode.zero_of(format) else [T.int32(0)] * 4 for x in xs)
            dots = [in_registers(start * 2, "uint32") for start in starts]
            for group in range(self.spread):
                column, is_own = first + group * X_GROUP, self.lane // 4 % self.spread == group
                at = column % format.step // 4 + quarter
                for pair in (0, 2):
                    codes = [
                        decode.code_word(format, of_step(row, column), at + 4 * half)
                        for half, row in product(halves, rows[pair : pair + 2])
                    ]
                    for x, eight in zip(xs, dots, strict=True):
                        own = [T.Select(is_own, x.codes[half], 0) for half in halves]
                        _mma(eight[2 * pair : 2 * pair + 4], codes, own)

            for (at, row), which in product(enumerate(rows), range(2)):
                column = first + (2 * quarter + which) % self.spread * X_GROUP + part * 16
                place = format, of_step(row, column), column % format.step
                for group8, (x, eight) in enumerate(zip(xs, dots, strict=True)):
                    term = decode.scale_at(*place) * _as_number(eight[2 * at + which])
                    if format.dmin_at is not None:
                        term += decode.offset_at(*place) * _as_number(x.acc[part][which])
                    if format.size == X_GROUP:  # K may end inside a stage
                        term = T.Select(column < inside, term, T.float32(0))
                    index = mma_tile, group8, at, which
                    T.buffer_store(self.acc, self.acc[index] + term * x.scales[which], index)

    def write(self, partial: Buffer, warp: Expr) -> None:
        """Store the totals at `partial[warp, row of x, row of w]`."""
        pairs, lanes = min(self.spread, 2), max(self.spread // 2, 1)
        tiles = range(self.mma_tiles), range(self.groups8)
        for mma_tile, group8, row, first in product(*tiles, range(4), range(0, 2, pairs)):
            own = (self.acc[mma_tile, group8, row, first + which] for which in range(pairs))
            (total,) = in_registers([reduce(T.Add, own)], "float32")
            warp_reduce(total.source, lanes, T.Add)
            with T.If(self.lane % lanes == 0), T.Then():
                i = group8 * 8 + (self.lane % 4 * 2 + first) // self.spread
                T.buffer_store(partial, total, [warp, i, mma_tile * 32 + self.lane // 4 * 4 + row])


def _as_number(register: Expr) -> Expr:
    return as_float(T.cast(register, "int32"))
