"""Cosine top-k in TensorIR.

It is declared tile by tile, since no schedule could bound the memory of a whole score matrix.
Each query keeps a sorted list, and meets the vectors in rising order of index. A new entry goes
behind its equals, which breaks ties by index.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Workload
from tuner.ops.cosine_topk.tiling import Tiling
from tuner.ops.tir.blocks import block_buffer, grid_block, opaque_block, reduce_block, write_block
from tuner.ops.tir.expressions import as_float, size_bits
from tuner.ops.tir.parameters import operand_parameters, prim_func, scratch_parameter, size_vars

VACANT = 3.0  # the distance of an empty place in a list, and of a vector past the end
GROUP = 8  # vectors that one comparison can rule out


def scale_of(largest: Any) -> Any:
    """The power of two that brings a row's `size_bits` near one, where no square overflows."""
    return T.reinterpret("float32", 254 - T.max(T.min(largest >> 23, 253), 1) << 23)


def inverse_length(largest: Any, squares: Any) -> Any:
    """The inverse norm of a scaled row, or zero for a row with no normal number."""
    return T.Select(largest >> 23 == 0, T.float32(0), T.float32(1) / T.sqrt(squares))


def distance_of(cosine: Any) -> Any:
    bounded = T.min(T.max(T.float32(1) - cosine, T.float32(0)), T.float32(2))
    return T.Select(size_bits(cosine) >= 0x7F800000, T.float32(2), bounded)


@T.inline
def _make_room(lists: Any, at: Any, place: Any, distance: Any, count: int) -> None:
    """Move farther entries down into `place`, `count` at a time."""
    distances, ids = T.meta_var(lists)
    moved, moved_ids = T.meta_var([T.alloc_local((count,), entries.dtype) for entries in lists])
    while T.And(place[0] - count >= at, distances[T.max(place[0] - count, at)] > distance):
        first: T.int64 = place[0] - count
        for i in T.unroll(count):
            moved[i] = distances[first + i]
            moved_ids[i] = ids[first + i]
        for i in T.unroll(count):
            distances[first + 1 + i] = moved[i]
        for i in T.unroll(count):
            ids[first + 1 + i] = moved_ids[i]
        place[0] = first


@T.inline
def _insert(lists: Any, at: Any, k: Any, value: Any, index: Any) -> None:
    distances, ids = T.meta_var(lists)
    distance: T.float32 = value  # TVM cannot place barriers for shared memory in a condition
    if distance < distances[at + k - 1]:
        place = T.alloc_local((1,), "int64")
        place[0] = at + k - 1
        if k > 16:
            _make_room(lists, at, place, distance, 8)
        _make_room(lists, at, place, distance, 1)
        distances[place[0]] = distance
        ids[place[0]] = T.cast(index, "int32")


def _reduce(name: str, into: Any, extent: Any, start: Any, step: Callable[..., Any]) -> None:
    """Reduce `step` over r into `into[j, i]`."""
    with grid_block(name, *into.shape, reduced=[extent]) as (j, i, r):
        with T.init():
            T.buffer_store(into, T.float32(start), [j, i])
        T.buffer_store(into, step(into[j, i], j, i, r), [j, i])


def declare(op: Operator, workload: Workload, tiled: Tiling | None = None) -> tirx.PrimFunc:
    """Its stages are the blocks `queries` and `vectors`, any `multiply`, `search` and `merge`."""
    m, n, dim, k = size_vars("queries", "vectors", "dim", "k")
    tiling, scratch = tiled or Tiling(), tiled is not None  # a template's tiling comes with scratch
    tile_m, tile_n, parts = tiling.tile_queries, tiling.tile_vectors, tiling.parts
    layout, padded = tiling.at(m, n, k, T.max), T.ceildiv(dim, tiling.tile_dim) * tiling.tile_dim
    listed = m * parts * k

    def measure(name: str, rows: Any, factors: Any) -> None:
        """Write a row's two factors. Multiplied by one and then the other, it has length one."""
        with T.serial(rows.shape[0]) as row, T.sblock(name):
            i = T.axis.spatial(rows.shape[0], row, "int64")
            T.reads(rows[i, 0:dim])
            T.writes(factors[i, 0:2])
            lowest = T.min_value("int32")
            largest = reduce_block(
                f"{name}_largest", dim, lambda r: size_bits(as_float(rows[i, r])), T.max, lowest
            )

            def square(r: Any) -> Any:
                value = as_float(rows[i, r]) * scale_of(largest)
                return value * value

            squares = reduce_block(f"{name}_squares", dim, square, operator.add, T.float32(0))
            both = scale_of(largest), inverse_length(largest, squares)
            extent = T.int64(2)
            write_block(f"{name}_factors", extent, factors, (i,), lambda j: T.Select(j == 0, *both))

    def score(sides: Any, query_tile: Any, vector_tile: Any, write: Callable[..., None]) -> None:
        """Write the distance from vector j of a tile to query i."""

        def unit(side: Any, row: Any, r: Any) -> Any:
            rows, factors = side
            at = T.min(row, rows.shape[0] - 1)
            value = as_float(rows[at, r]) * factors[at, 0] * factors[at, 1]
            return T.if_then_else(r < dim, value, T.float32(0))

        ours, theirs = (block_buffer("float32", size, padded) for size in (tile_m, tile_n))
        for name, into, side, first in (
            ("unit_queries", ours, sides[0], query_tile * tile_m),
            ("unit_vectors", theirs, sides[1], vector_tile * tile_n),
        ):
            with grid_block(name, into.shape[0], padded) as (row, r):
                T.buffer_store(into, unit(side, first + row, r), [row, r])
        acc = block_buffer("float32", tile_n, tile_m)
        _reduce("product", acc, padded, 0, lambda s, j, i, r: s + theirs[j, r] * ours[i, r])
        with grid_block("distance", *acc.shape) as (j, i):
            there = vector_tile * tile_n + j < n
            write(j, i, T.Select(there, distance_of(acc[j, i]), T.float32(VACANT)))

    @T.inline
    def select(read: Any, lists: Any, query_tile: Any, vector_tile: Any, part: Any) -> None:
        least = block_buffer("float32", tile_n // GROUP, tile_m)
        _reduce("least", least, GROUP, VACANT, lambda s, g, i, r: T.min(s, read(g * GROUP + r, i)))
        for i in T.serial(T.int64(tile_m)):
            with T.sblock("select"):
                vi = T.axis.remap("S", [i])
                at = T.meta_var(((query_tile * tile_m + vi) * parts + part) * k)
                T.reads(least[0 : tile_n // GROUP, vi], read(slice(0, tile_n), vi))
                T.writes(lists[0][at : at + k], lists[1][at : at + k])
                if query_tile * tile_m + vi < m:
                    if vector_tile == part * layout.part_tiles:
                        for place in T.serial(k):
                            T.buffer_store(lists[0], T.float32(VACANT), [at + place])
                    for g in T.serial(T.int64(tile_n // GROUP), unroll=False):
                        nearest: T.float32 = least[g, vi]
                        if nearest < lists[0][at + k - 1]:
                            for r in T.serial(T.int64(GROUP), unroll=False):
                                j = T.meta_var(g * GROUP + r)
                                _insert(lists, at, k, read(j, vi), vector_tile * tile_n + j)

    def search(sides: Any, lists: Any, scores: Any, first: Any, count: Any) -> None:
        """Search for `count` tiles of queries, from `first` on."""
        if scores is not None:
            with grid_block("multiply", layout.vector_tiles, count) as (column, row):
                T.reads(*_whole(*sides[0], *sides[1]))
                T.writes(scores[row, column, 0:tile_n, 0:tile_m])
                score(sides, first + row, column, partial(_store, scores, (row, column)))
        with grid_block("search", count, parts) as (row, part):
            T.reads(*_whole(*sides[0], *sides[1], *([] if scores is None else [scores])))
            T.writes(*_whole(*lists))
            before = part * layout.part_tiles
            steps = T.max(T.min(layout.part_tiles, layout.vector_tiles - before), 0)
            with T.serial(steps) as step, T.sblock("tile"):
                column = T.axis.opaque(layout.vector_tiles, before + step, "int64")
                if scores is None:
                    tile, place = block_buffer("float32", tile_n, tile_m), list[Any]()
                    score(sides, row, column, partial(_store, tile, place))
                else:
                    tile, place = scores, [row, column]
                select(lambda j, i: tile[(*place, j, i)], lists, first + row, column, part)

    @T.inline
    def merge(lists: Any, distances: Any, ids: Any) -> None:
        for i in T.serial(m):
            with T.sblock("merge"):
                vi = T.axis.remap("S", [i])
                at = T.meta_var(vi * parts * k)
                T.reads()
                T.writes(distances[vi, 0:k], ids[vi, 0:k])
                used = T.meta_var(T.ceildiv(layout.vector_tiles, layout.part_tiles))
                for other in T.serial(at + k, at + used * k):
                    _insert(lists, at, k, lists[0][other], lists[1][other])
                for place in T.serial(k):
                    distances[vi, place] = lists[0][at + place]
                    ids[vi, place] = lists[1][at + place]

    def body(queries: Any, vectors: Any, distances: Any, ids: Any, memory: Any) -> None:
        def kept(shape: Any, at: Any, kind: str = "float32") -> Any:
            if not scratch:
                return T.sblock_alloc_buffer(shape, kind)
            return T.decl_buffer(shape, kind, memory.data, elem_offset=at, align=4)

        sides = (queries, kept((m, 2), T.int64(0))), (vectors, kept((n, 2), 2 * m))
        lists = kept((listed,), layout.distances_at), kept((listed,), layout.ids_at, "int32")
        measure("queries", *sides[0])
        measure("vectors", *sides[1])
        if tiling.stores_scores:
            chunk = layout.chunk_tiles
            scores = kept((chunk, layout.vector_tiles, tile_n, tile_m), layout.scores_at)
            with T.serial(T.ceildiv(layout.query_tiles, chunk)) as at, T.sblock("slab"):
                first = T.axis.opaque(layout.query_tiles, at * chunk, "int64")
                search(sides, lists, scores, first, T.min(chunk, layout.query_tiles - first))
        else:
            search(sides, lists, None, 0, layout.query_tiles)
        merge(lists, distances, ids)

    @prim_func
    def main() -> None:
        given = operand_parameters(op, workload, (m, n, dim, k))
        memory = scratch_parameter() if scratch else None
        with opaque_block("root"):
            body(**given, memory=memory)

    return main


def _store(into: Any, place: Any, j: Any, i: Any, value: Any) -> None:
    T.buffer_store(into, value, [*place, j, i])


def _whole(*buffers: Any) -> list[Any]:
    return [buffer[tuple(slice(0, size) for size in buffer.shape)] for buffer in buffers]
