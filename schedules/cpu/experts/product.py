"""A block of rows times some columns of one expert's weight, which is read where it lies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.moe.options import ExpertsSpec
from tuner.ops.tir.blocks import block_buffer, opaque_block
from tuner.ops.tir.expressions import as_float
from tuner.schedules.cpu.experts.config import ExpertsConfig
from tuner.schedules.cpu.simd import prefetch

_DEPTH = 32  # rows of a transposed weight that are read side by side
_LINE_BYTES = 64


def kept(*values: Any) -> list[Any]:
    """Pass numbers through memory, or TVM would inline them in every index."""
    held = block_buffer("int64", len(values))
    for at, value in enumerate(values):
        T.buffer_store(held, T.cast(value, "int64"), [at])
    return [T.Bind(held[at]) for at in range(len(values))]


def _lanes(count: int) -> Any:
    return T.vectorized(T.int64(count)) if count > 1 else T.serial(T.int64(1))


@dataclass(frozen=True)
class Product:
    """It sets `sums[i, j]` for i below `rows` and j below `columns`. x is in fp32."""

    config: ExpertsConfig
    spec: ExpertsSpec
    lanes: int
    x: Any
    row_of: Callable[[Any], Any]  # a row of the block -> that of x
    rows: Any
    w: Any
    expert: Any
    first: Any  # of the weight's columns
    columns: Any
    sums: Callable[[Any, Any], tuple[Any, list[Any]]]  # -> a buffer, and a place in it

    def run(self) -> None:
        (self._across if self.spec.transposed else self._along)()

    def _row_tiles(self, tile: Callable[[list[Any], Any], None]) -> None:
        """Call `tile` with each tile's rows of x, and the first one's place in the block."""

        def at(start: Any, height: int) -> None:
            with opaque_block("tile"):
                tile(kept(*(self.row_of(start + i) for i in range(height))), start)

        tile_m = self.config.tile_m
        with T.serial(self.rows // tile_m) as index:
            at(index * tile_m, tile_m)
        for rest in range(1, tile_m):
            with T.If(self.rows % tile_m == rest), T.Then():
                at(self.rows - rest, rest)

    def _lines(self, elements: int) -> range:
        step = _LINE_BYTES // DTYPES[self.spec.dtype].itemsize
        return range(0, elements * self.config.prefetch, step)

    def _along(self) -> None:
        """Vectors run along K. A tile's columns past the last repeat it, and are never read."""
        with T.serial(T.ceildiv(self.columns, self.config.tile_n)) as index:
            self._row_tiles(partial(self._dots, index * self.config.tile_n))

    def _dots(self, j: Any, x_rows: list[Any], i: Any) -> None:
        w, lanes, width, k = self.w, self.lanes, self.config.tile_n, self.x.shape[1]
        w_rows = kept(*(T.min(self.first + j + at, w.shape[1] - 1) for at in range(width)))
        acc, own = (
            block_buffer("float32", len(x_rows), width, lanes),
            block_buffer("float32", width, lanes),
        )
        places = [(row, column) for row in range(len(x_rows)) for column in range(width)]
        for row, column in places:
            with _lanes(lanes) as lane:
                T.buffer_store(acc, T.float32(0), [row, column, lane])

        with T.serial(k // lanes) as step:
            for line in self._lines(width * lanes):  # the next tile's rows lie in one piece
                ahead = w[self.expert, w_rows[-1] + 1, step * (width * lanes) + line]
                T.evaluate(prefetch.hint(ahead, 1))
            r = step * lanes
            for column, row in enumerate(w_rows):
                with _lanes(lanes) as lane:
                    T.buffer_store(own, as_float(w[self.expert, row, r + lane]), [column, lane])
            for row, column in places:
                with _lanes(lanes) as lane:
                    term = self.x[x_rows[row], r + lane] * own[column, lane]
                    T.buffer_store(acc, acc[row, column, lane] + term, [row, column, lane])
        four = block_buffer("float32", 4)
        for row, column in places:
            with _lanes(4) as lane:
                parts = (acc[row, column, at + lane] for at in range(0, lanes, 4))
                T.buffer_store(four, reduce(add, parts), [lane])
            into, place = self.sums(i + row, j + column)
            T.buffer_store(into, (four[0] + four[2]) + (four[1] + four[3]), place)
        with T.serial(k // lanes * lanes, k) as r:
            for row, column in places:
                into, place = self.sums(i + row, j + column)
                term = self.x[x_rows[row], r] * as_float(w[self.expert, w_rows[column], r])
                T.buffer_store(into, into[tuple(place)] + term, place)

    def _across(self) -> None:
        """Vectors run along N: whole tiles, then single vectors, then single columns."""
        k, done = self.x.shape[1], T.int64(0)
        with T.serial(self.rows) as i, T.serial(self.columns) as j:
            into, place = self.sums(i, j)
            T.buffer_store(into, T.float32(0), place)
        with T.serial(T.ceildiv(k, _DEPTH)) as block:
            for vectors, lanes in ((self.config.tile_n, self.lanes), (1, self.lanes), (1, 1)):
                count = (self.columns - done) // (vectors * lanes)
                with T.serial(count) as index:
                    j = done + index * (vectors * lanes)
                    self._row_tiles(partial(self._outer, block * _DEPTH, j, vectors, lanes))
                done = self.columns // (vectors * lanes) * (vectors * lanes)

    def _outer(
        self, start: Any, j: Any, vectors: int, lanes: int, x_rows: list[Any], i: Any
    ) -> None:
        w, (start, j) = self.w, kept(start, j)
        acc, own = (
            block_buffer("float32", len(x_rows), vectors, lanes),
            block_buffer("float32", vectors, lanes),
        )
        places = [(row, vector) for row in range(len(x_rows)) for vector in range(vectors)]
        for row, vector in places:
            with _lanes(lanes) as lane:
                source, place = self.sums(i + row, j + vector * lanes + lane)
                T.buffer_store(acc, source[tuple(place)], [row, vector, lane])
        with T.serial(T.min(self.x.shape[1] - start, _DEPTH)) as step:
            r, column = start + step, self.first + j
            for line in self._lines(vectors * lanes):
                T.evaluate(prefetch.hint(w[self.expert, r + _DEPTH, column + line], 2))
            for vector in range(vectors):
                with _lanes(lanes) as lane:
                    value = as_float(w[self.expert, r, column + vector * lanes + lane])
                    T.buffer_store(own, value, [vector, lane])
            for row, vector in places:
                with _lanes(lanes) as lane:
                    term = self.x[x_rows[row], r] * own[vector, lane]
                    T.buffer_store(acc, acc[row, vector, lane] + term, [row, vector, lane])
        for row, vector in places:
            with _lanes(lanes) as lane:
                into, place = self.sums(i + row, j + vector * lanes + lane)
                T.buffer_store(into, acc[row, vector, lane], place)
