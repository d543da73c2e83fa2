"""Cosine distances on the tensor cores, as accurate as fp32's.

Rows are scaled by powers of two into a range that fp16 holds. An fp32 value is then the sum of two
fp16 values, so three products of halves stand for one. As in the GEMV, a lane hands its 16 bytes
to mma as they lie.
"""

import operator

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.cosine_topk.declaration import VACANT, distance_of, inverse_length, scale_of
from tuner.ops.tir.expressions import size_bits
from tuner.schedules.cuda.ptx import arithmetic, mma, vectors
from tuner.schedules.cuda.ptx.memory import View, address
from tuner.schedules.cuda.ptx.shuffles import warp_reduce
from tuner.schedules.cuda.sm90.cosine_topk.config import CosineConfig

ROW_LANES = 8  # lanes that take a row's norm together
_LOADS = 4  # in flight in each of those lanes


@T.meta_class
class Scores:
    """`factors` has each query's scale and inverse length, and then each vector's.

    `fragments` has the converted queries, in groups of 8, with each step in the order of the lanes.
    """

    def __init__(
        self, config: CosineConfig, dtype: str, rows: list[Buffer], factors: View, fragments: View
    ) -> None:
        self.config, self.dtype, self.lanes = config, dtype, vectors.lanes(dtype)
        (self.queries, self.vectors), self.factors, self.fragments = rows, factors, fragments
        self.m, self.dim = self.queries.shape
        self.n, self.steps = self.vectors.shape[0], T.ceildiv(self.dim, 4 * self.lanes)
        self.query_groups, self.vector_groups = config.tile_queries // 8, config.warp_vectors // 8

    @T.inline
    def _convert(self, words: Buffer, at: Expr, scale: Expr) -> None:
        """Four fp32 values become their four high halves, and then their four low ones."""
        values = T.alloc_local((self.lanes,), "float32")
        for i in T.unroll(self.lanes):
            values[i] = vectors.value(words, at, i, self.dtype) * scale
        if self.dtype == "fp32":
            for i in T.unroll(4):
                low, high = T.meta_var((values[i % 2 * 2], values[i % 2 * 2 + 1]))
                T.ptx["cvt.rn.f16x2.f32"](words[at, i], high, low)
                values[i % 2 * 2] -= arithmetic.to_float(words[at, i], "fp16")
                values[i % 2 * 2 + 1] -= arithmetic.to_float(words[at, i] >> 16, "fp16")
        else:
            vectors.pack(words, at, values, self.dtype)

    def _fragment(self, group8: Expr, step: Expr, lane: Expr) -> Expr:
        return address(self.fragments, T.cast(group8, "int64") * self.steps + step, 4 * lane)

    @T.inline
    def measure(self, is_query: bool, row: Expr, member: Expr) -> None:
        """Write a row's factors, and a query's fragments. Past the last query, those are zeros."""
        rows = T.meta_var(self.queries if is_query else self.vectors)
        words = T.alloc_local((_LOADS, 4), "uint32")
        largest, squares = T.alloc_local((1,), "int32"), T.alloc_local((1,), "float32")
        largest[0] = 0
        squares[0] = T.float32(0)
        for iteration in T.unroll(2):
            scale: T.float32 = scale_of(largest[0])
            for first in T.serial(member, 4 * self.steps, step=_LOADS * ROW_LANES, unroll=False):
                for v in T.unroll(_LOADS):
                    column = T.meta_var((first + v * ROW_LANES) * self.lanes)
                    inside = T.meta_var(T.And(row < rows.shape[0], column < self.dim))
                    vectors.load(words, v, address(rows, row, column), inside)
                for v in T.unroll(_LOADS):
                    for i in T.unroll(self.lanes):
                        value: T.float32 = vectors.value(words, v, i, self.dtype)
                        if iteration == 0:
                            largest[0] = T.max(largest[0], size_bits(value))
                        else:
                            squares[0] += (value * scale) * (value * scale)
                    own = T.meta_var(first + v * ROW_LANES)
                    if is_query:
                        if iteration == 1 and own < 4 * self.steps:
                            self._convert(words, v, scale)
                            place = T.meta_var((row // 8, own // 4, row % 8 * 4 + own % 4))
                            vectors.store(self._fragment(*place), words, v)
            if iteration == 0:
                warp_reduce(largest, ROW_LANES, T.max)
        warp_reduce(squares, ROW_LANES, operator.add)
        if member == 0 and row < rows.shape[0]:
            T.ptx["st.global.v2.f32"](
                address(self.factors, row if is_query else self.m + row, 0),
                scale_of(largest[0]), inverse_length(largest[0], squares[0]),
            )  # fmt: skip

    @T.inline
    def distances(self, acc: Buffer, query: Expr, vector: Expr, lane: Expr) -> None:
        """Compute the distances of a warp's tile, which starts at this query and this vector."""
        factors = T.alloc_local((self.vector_groups, 2), "float32")
        for o in T.unroll(self.vector_groups):
            own = T.meta_var(self.m + T.min(vector + o * 8 + lane // 4, self.n - 1))
            T.ptx["ld.global.v2.f32"](factors[o, 0], factors[o, 1], address(self.factors, own, 0))
        self._multiply(acc, factors, query, vector, lane)
        inverses = T.alloc_local((2 * self.query_groups,), "float32")
        for q in T.unroll(2 * self.query_groups):
            own = T.meta_var(T.min(query + q // 2 * 8 + lane % 4 * 2 + q % 2, self.m - 1))
            T.ptx["ld.global.f32"](inverses[q], address(self.factors, own, 1))
        for s in T.unroll(acc.shape[0]):
            i, j = T.meta_var(self.position(s, 0))
            cosine: T.float32 = acc[s] * factors[j // 8, 1] * inverses[i // 4 + i % 2]
            inside = T.meta_var(vector + j + lane // 4 < self.n)
            acc[s] = T.Select(inside, distance_of(cosine), T.float32(VACANT))

    def position(self, s: Expr, lane: Expr) -> tuple[Expr, Expr]:
        """The query and the vector of a lane's accumulator, within the warp's tile."""
        query = s // 4 % self.query_groups * 8 + lane % 4 * 2 + s % 2
        return query, s // 4 // self.query_groups * 16 + s // 2 % 2 * 8 + lane // 4

    @T.inline
    def _multiply(
        self, acc: Buffer, factors: Buffer, query: Expr, vector: Expr, lane: Expr
    ) -> None:
        loads = T.meta_var(self.config.loads)
        ours = T.alloc_local((self.query_groups * loads, 4), "uint32")
        theirs = T.alloc_local((self.vector_groups * loads, 4), "uint32")
        for s in T.unroll(acc.shape[0]):
            acc[s] = T.float32(0)
        for first in T.serial(0, self.steps, step=loads, unroll=False):
            for at in T.unroll(self.vector_groups * loads):
                row = T.meta_var(vector + at // loads * 8 + lane // 4)
                column = T.meta_var(((first + at % loads) * 4 + lane % 4) * self.lanes)
                inside = T.meta_var(T.And(row < self.n, column < self.dim))
                vectors.load(theirs, at, address(self.vectors, row, column), inside)
            for at in T.unroll(self.query_groups * loads):
                step = T.meta_var(first + at % loads)
                source = T.meta_var(self._fragment(query // 8 + at // loads, step, lane))
                vectors.load(ours, at, source, step < self.steps)
            for step in T.unroll(loads):
                for o in T.unroll(self.vector_groups):
                    self._convert(theirs, o * loads + step, factors[o, 0])
                for tile in T.unroll(acc.shape[0] // 4):
                    a = T.meta_var(tile // self.query_groups * 2 * loads + step)
                    b = T.meta_var(tile % self.query_groups * loads + step)
                    self._add_step(acc, 4 * tile, theirs, a, ours, b)

    def _add_step(
        self, acc: Buffer, at: Expr, theirs: Buffer, a: Expr, ours: Buffer, b: Expr
    ) -> None:
        """Tensor cores round towards zero, so they add up one step and no more."""
        dtype, below = "bf16" if self.dtype == "bf16" else "fp16", a + self.config.loads
        part = T.alloc_local((4,), "float32")
        four, before = [part[c] for c in range(4)], [T.float32(0)] * 4
        for i, j in ((2, 0), (0, 2), (0, 0)) if self.dtype == "fp32" else ((0, 0), (2, 2)):
            rows = theirs[a, i], theirs[below, i], theirs[a, i + 1], theirs[below, i + 1]
            mma.multiply(four, rows, (ours[b, j], ours[b, j + 1]), before, dtype)
            before = four
        for c in range(4):
            T.buffer_store(acc, acc[at + c] + part[c], [at + c])
