"""A warp's product of one vector with a chunk of an expert's weight: 16 rows, and some columns.

mma multiplies by eight vectors at once. Here each of them has an eighth of x, and zeros elsewhere.
So a lane loads only that part of x, and a row's result is the sum of its eight.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import BLOCK
from tuner.ops.moe.declaration import scale_place
from tuner.ops.moe.options import ExpertsSpec
from tuner.ops.weights.lowbit.format import BLOCK_COLUMNS, BLOCK_ROWS, THREADS, LowBitFormat
from tuner.schedules.cuda.ptx import mma, tma, vectors
from tuner.schedules.cuda.ptx.arithmetic import in_registers, instruction
from tuner.schedules.cuda.ptx.memory import evict_first, streaming_load
from tuner.schedules.cuda.sm90.experts.gemv.config import TILE, ExpertsGemvConfig
from tuner.schedules.cuda.sm90.gemm.mainloop import expansion

Vector = Callable[[Expr], Expr]  # a column -> its address
_PREFETCH_BYTES = 2048  # of each row of w
_ONES = {"bf16": 0x3F803F80, "fp16": 0x3C003C00}


def _words(name: str, count: int, source: Expr, inside: Expr, *policy: Expr) -> list[Expr]:
    """Start loading some words; they are zeros unless they are `inside` their tensor."""
    words = in_registers([0] * count, "uint32")
    T.evaluate(T.ptx[name](*words, source, *policy, pred=inside, preserve_dst=True))
    return words


@dataclass(frozen=True)
class Weight:
    """The weights of all experts, each [n, k]."""

    config: ExpertsGemvConfig
    spec: ExpertsSpec
    w: Buffer
    scale: Buffer | None
    n: Expr
    k: Expr
    lane: Expr
    by_fma: bool  # see `expansion.needs_fma`

    def _address(self, expert: Expr, row: Expr, column: Expr, byte: Expr = 0) -> Expr:
        """That of an element or, in a low-bit weight, of a byte of the block that has it."""
        w, itemsize = self.w, DTYPES[self.spec.w_dtype].itemsize
        if format := self.spec.low_bit:
            row, column, itemsize = row // BLOCK_ROWS, column // BLOCK_COLUMNS, format.nbytes
        index = (T.cast(expert, "int64") * w.shape[1] + row) * w.shape[2] + column
        return T.reinterpret("handle", T.reinterpret("int64", w.data) + index * itemsize + byte)

    def _codes(self, source: Expr, inside: Expr) -> list[Expr]:
        """Start loading 16 bytes that this SM reads once."""
        policy = [evict_first()] if self.config.evict_w else []
        return _words(streaming_load(self.config.evict_w), 4, source, inside, *policy)

    def prefetch(self, expert: Expr, top: Expr) -> None:
        """Start bringing a tile's rows into L2. Four tiles share a low-bit weight's blocks."""
        if format := self.spec.low_bit:
            quarter = T.min(self.w.shape[2] * (format.nbytes // 4), TILE * _PREFETCH_BYTES)
            inside, nbytes = self.lane == 0, quarter
            source = self._address(expert, top, 0, top // TILE % 4 * quarter)
        else:
            inside, itemsize = (
                T.And(self.lane < TILE, top + self.lane < self.n),
                self.w.dtype.bits // 8,
            )
            source, nbytes = self._address(expert, top + self.lane, 0), self.k * itemsize
            nbytes = T.min(nbytes, _PREFETCH_BYTES)
        with T.If(inside), T.Then():
            tma.prefetch_bytes(source, nbytes)

    def product(self, expert: Expr, top: Expr, first: Expr, x: Vector) -> list[Expr]:
        """The lane's share of the sums of its two rows, for the chunk at `top` and `first`."""
        acc = in_registers([0] * 4, "float32")
        if self.spec.low_bit:
            self._low_bit(acc, expert, top, first, x, self.spec.low_bit)
            return [acc[0] + acc[1], acc[2] + acc[3]]
        rows, scales = [top + self.lane // 4 + 8 * lower for lower in range(2)], [T.float32(1)] * 2
        if self.scale is not None:  # a lane's two sums cover one block of scales
            column = T.min(first + self.lane % 4 * BLOCK, self.k - 1)
            places = (scale_place(expert, T.min(r, self.n - 1), column, self.spec) for r in rows)
            scales = [instruction("ld.global.f32", self.scale.ptr_to([*at])) for at in places]
        self._plain(acc, expert, rows, first, x)
        return [(acc[0] + acc[1]) * scales[0], (acc[2] + acc[3]) * scales[1]]

    def _multiply(self, acc: list[Expr], w: Sequence[Expr], x: Sequence[Expr], eighth: int) -> None:
        own = [T.Select(self.lane // 4 == eighth, word, T.uint32(0)) for word in x]
        mma.multiply(acc, w, own, acc, self.spec.dtype)

    def _plain(
        self, acc: list[Expr], expert: Expr, rows: list[Expr], first: Expr, x: Vector
    ) -> None:
        """A lane's 16 bytes of a row go to mma in their own order, which a sum does not mind."""
        spec, lane, loads = self.spec, self.lane, self.config.loads
        each = vectors.lanes(spec.w_dtype)
        columns = [first + (at * 4 + lane % 4) * each for at in (*range(loads), lane // 4)]
        ws = [
            [self._codes(self._address(expert, r, c), T.And(r < self.n, c < self.k)) for r in rows]
            for c in columns[:-1]
        ]
        inside = T.And(lane // 4 < loads, columns[-1] < self.k)
        xs = [
            word
            for at in range(0, each, 8)
            for word in _words("ld.global.v4.b32", 4, x(columns[-1] + at), inside)
        ]
        T.evaluate(T.cuda.warp_sync())  # keeps every load ahead of the first wait for one
        if spec.scaled:  # a word of codes becomes its even columns, and then its odd ones
            xs = [
                instruction("prmt.b32", *xs[at : at + 2], T.uint32(order), dtype="uint32")
                for at in range(0, len(xs), 2)
                for order in (0x5410, 0x7632)
            ]
        for eighth, both in enumerate(ws):
            upper, lower = (self._expanded(own) if spec.scaled else own for own in both)
            for at in range(0, len(xs), 2):
                w = upper[at], lower[at], upper[at + 1], lower[at + 1]
                self._multiply(acc, w, xs[at : at + 2], eighth)

    def _expanded(self, codes: list[Expr]) -> list[Expr]:
        format, one = LowBitFormat(self.spec.w_dtype, self.spec.dtype), _ONES[self.spec.dtype]
        values = T.alloc_local((2 * len(codes),), "uint32")
        for at in range(2 * len(codes)):
            expansion.expand(
                values[at], codes[at // 2], at % 2 * 8, T.uint32(one), None, format, self.by_fma
            )
        return [values[at] for at in range(2 * len(codes))]

    def _low_bit(
        self, acc: list[Expr], expert: Expr, top: Expr, first: Expr, x: Vector, format: LowBitFormat
    ) -> None:
        """A block is in the order of wgmma's registers, which for one warp is that of mma's."""
        thread, loaded = top // TILE % 4 * 32 + self.lane, []
        for step in range(self.config.span(self.spec) // BLOCK_COLUMNS):
            start = first + step * BLOCK_COLUMNS

            def load(name: str, count: int, byte: Expr, start: Expr = start) -> list[Expr]:
                return _words(name, count, self._address(expert, top, start, byte), start < self.k)

            def of_groups(at: int, size: int) -> list[Expr]:
                bytes_at = (
                    at + (g * BLOCK_ROWS + thread // 4 * 2) * size for g in range(format.groups)
                )
                return [load(f"ld.global.b{16 * size}", 1, byte)[0] for byte in bytes_at]

            places = ((vector * THREADS + thread) * 16 for vector in range(format.bits // 2))
            sources = (self._address(expert, top, start, byte) for byte in places)
            codes = [word for own in sources for word in self._codes(own, start < self.k)]
            scales = of_groups(format.scales_at, format.scale_bytes)
            zeros = of_groups(format.zeros_at, 1) if format.zero_points else [None] * len(scales)
            factor = None
            if format.codes == "nvfp4":
                factor = T.reinterpret("float32", *load("ld.global.b32", 1, format.factor_at))
            columns = (start + self.lane // 4 * 16 + self.lane % 4 * 2 + at for at in (0, 8))
            xs = [_words("ld.global.b32", 1, x(column), column < self.k)[0] for column in columns]
            loaded.append((codes, scales, zeros, factor, xs))
        T.evaluate(T.cuda.warp_sync())
        for codes, scales, zeros, factor, xs in loaded:
            for eighth in range(8):
                if eighth * 16 % format.group_size == 0:
                    group = eighth * 16 // format.group_size
                    numbers = [
                        (
                            expansion.scale_of(scales[group], row, factor, format),
                            expansion.zero_of(zeros[group], row, format),
                        )
                        for row in range(2)
                    ]
                w = T.alloc_local((4,), "uint32")
                for at in range(4):
                    word, place = divmod(4 * eighth + at, format.per_word)
                    expansion.expand(
                        w[at],
                        codes[word],
                        place * format.bits,
                        *numbers[at % 2],
                        format,
                        self.by_fma,
                    )
                self._multiply(acc, [w[at] for at in range(4)], xs, eighth)
