"""Cosine top-k: take the rows' norms, search each part of the vectors, and merge the lists."""

from collections.abc import Sequence

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tuner.ops import Workload
from tuner.ops.cosine_topk.declaration import VACANT
from tuner.ops.cosine_topk.tiling import Tiling
from tuner.schedules.cuda.ptx import pdl
from tuner.schedules.cuda.ptx.memory import View, address
from tuner.schedules.cuda.signature import argument, entry, scratch_argument, size
from tuner.schedules.cuda.sm90.cosine_topk.config import CosineConfig
from tuner.schedules.cuda.sm90.cosine_topk.scores import ROW_LANES, Scores
from tuner.schedules.cuda.sm90.cosine_topk.warp_list import WarpList
from tuner.schedules.device import Device

_WARPS = 4  # in the blocks that select from memory
Lists = Sequence[Buffer | View]  # distances, and ids


def trace(config: CosineConfig, workload: Workload, device: Device, tiling: Tiling) -> PrimFunc:
    tile_m, tile_n = config.tile_queries, config.tile_vectors
    parts, slots = config.parts, config.slots
    m, n, dim, k = map(size, ("queries", "vectors", "dim", "k"))
    layout = tiling.at(T.cast(m, "int64"), T.cast(n, "int64"), T.cast(k, "int64"), T.max)
    counts = layout.query_tiles, layout.vector_tiles, layout.part_tiles
    query_tiles, vector_tiles, part_tiles = (T.cast(count, "int32") for count in counts)
    acc_count, iterations = tile_m * config.warp_vectors // 32, tile_n // 32

    @T.inline
    def measure(scores: Scores) -> None:
        with T.attr({"tirx.device_entry": True}):
            block = T.cta_id([query_tiles * (tile_m // 8) + T.ceildiv(n, 8)])
            thread = T.thread_id([8 * ROW_LANES])
            pdl.wait_and_launch_dependents(config.early_start)
            row: T.int32 = block * 8 + thread // ROW_LANES
            if block < query_tiles * (tile_m // 8):
                scores.measure(True, row, thread % ROW_LANES)
            else:
                scores.measure(False, row - query_tiles * tile_m, thread % ROW_LANES)

    @T.inline
    def write(best: WarpList, lists: Lists, query: Expr, part: Expr) -> None:
        for s in T.unroll(slots):
            if best.place(s) >= 0:
                column = T.meta_var(part * k + best.place(s))
                T.ptx["st.global.f32"](address(lists[0], query, column), best.distances[s])
                T.ptx["st.global.b32"](address(lists[1], query, column), best.ids[s])

    @T.inline
    def stream(scores: Scores, lists: Lists) -> None:
        """A block searches one part for a tile of queries. Lists wait in shared memory."""
        with T.attr({"tirx.device_entry": True}):
            T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
            block = T.cta_id([query_tiles * parts])
            warp = T.warp_id([config.warps])
            lane = T.lane_id([32])
            pool = T.SMEMPool()
            tile = pool.alloc((tile_m, tile_n + 4), "float32", align=16)
            parked = pool.alloc((tile_m, slots, 32), "float32", align=16)
            parked_ids = pool.alloc((tile_m, slots, 32), "int32", align=16)
            pool.commit()
            query: T.int32 = T.truncmod(block, query_tiles) * tile_m
            part: T.int32 = T.truncdiv(block, query_tiles)
            start: T.int32 = part * part_tiles
            end: T.int32 = T.max(T.min(start + part_tiles, vector_tiles), start + 1)
            acc = T.alloc_local((acc_count,), "float32")
            values = T.alloc_local((iterations,), "float32")
            best = WarpList(slots, k, lane)
            pdl.wait_and_launch_dependents(config.early_start)
            for iteration in T.serial(start, end, unroll=False):
                scores.distances(acc, query, iteration * tile_n + warp * config.warp_vectors, lane)
                T.cuda.cta_sync()
                for s in T.unroll(acc_count):
                    i, j = T.meta_var(scores.position(s, lane))
                    tile[i, warp * config.warp_vectors + j] = acc[s]
                T.cuda.cta_sync()
                rows = T.meta_var(T.min(tile_m, m - query))
                for own in T.serial(warp, rows, step=config.warps, unroll=False):
                    if iteration == start:
                        best.clear()
                    else:
                        for s in T.unroll(slots):
                            best.distances[s] = parked[own, s, lane]
                            best.ids[s] = parked_ids[own, s, lane]
                    for it in T.unroll(iterations):
                        values[it] = tile[own, it * 32 + lane]
                    best.offer(values, iteration * tile_n)
                    if iteration == end - 1:
                        write(best, lists, query + own, part)
                    else:
                        for s in T.unroll(slots):
                            parked[own, s, lane] = best.distances[s]
                            parked_ids[own, s, lane] = best.ids[s]

    @T.inline
    def multiply(scores: Scores, stored: View, first: Expr, count: Expr) -> None:
        """Store the scores of `count` queries."""
        with T.attr({"tirx.device_entry": True}):
            T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
            tiles = T.meta_var(T.ceildiv(count, tile_m))
            block = T.cta_id([tiles * vector_tiles])
            warp = T.warp_id([config.warps])
            lane = T.lane_id([32])
            query: T.int32 = T.truncmod(block, tiles) * tile_m
            vector: T.int32 = T.truncdiv(block, tiles) * tile_n + warp * config.warp_vectors
            acc = T.alloc_local((acc_count,), "float32")
            pdl.wait_and_launch_dependents(config.early_start)
            scores.distances(acc, first + query, vector, lane)
            for s in T.unroll(acc_count):
                i, j = T.meta_var(scores.position(s, lane))
                T.ptx["st.global.f32"](address(stored, query + i, vector + j), acc[s])

    @T.inline
    def scan(best: WarpList, matrix: View, row: Expr, start: Expr, end: Expr) -> None:
        values = T.alloc_local((8,), "float32")
        pdl.wait_and_launch_dependents(config.early_start)
        best.clear()
        for first in T.serial(start, end, step=8 * 32, unroll=False):
            for it in T.unroll(8):
                column = T.meta_var(first + it * 32 + best.lane)
                values[it] = T.float32(VACANT)
                source = T.meta_var(address(matrix, row, column))
                T.ptx["ld.global.f32"](values[it], source, pred=column < end, preserve_dst=True)
            best.offer(values, first)

    @T.inline
    def select(stored: View, lists: Lists, first: Expr, count: Expr) -> None:
        with T.attr({"tirx.device_entry": True}):
            block = T.cta_id([T.ceildiv(count * parts, _WARPS)])
            warp = T.warp_id([_WARPS])
            lane = T.lane_id([32])
            task = T.meta_var(block * _WARPS + warp)
            row, part = T.meta_var((task // parts, task % parts))
            best, span = WarpList(slots, k, lane), T.meta_var(part_tiles * tile_n)
            if row < count:
                scan(best, stored, row, part * span, T.min(part * span + span, n))
                write(best, lists, first + row, part)

    @T.inline
    def merge(lists: Lists, results: Lists) -> None:
        with T.attr({"tirx.device_entry": True}):
            block = T.cta_id([T.ceildiv(m, _WARPS)])
            warp = T.warp_id([_WARPS])
            lane = T.lane_id([32])
            query: T.int32 = block * _WARPS + warp
            best = WarpList(slots, k, lane)
            if query < m:
                scan(best, lists[0], query, 0, parts * k)
                for s in T.unroll(slots):  # from a place in the lists to the id that is there
                    T.ptx["ld.global.b32"](best.ids[s], address(lists[1], query, best.ids[s]))
                write(best, results, query, 0)

    @T.prim_func
    def main() -> None:
        queries = argument("queries", (m, dim), workload.dtype)
        vectors = argument("vectors", (n, dim), workload.dtype)
        distances = argument("distances", (m, k), "fp32", align=4)
        ids = argument("ids", (m, k), "int32", align=4)
        scratch = scratch_argument()
        fragments_at: T.let = layout.words
        factors = T.meta_var(View.of_words(scratch, 0, 2))
        fragments = T.meta_var(View.of_words(scratch, fragments_at, 128))
        scores = Scores(config, workload.dtype, [queries, vectors], factors, fragments)
        places = T.meta_var((layout.distances_at, layout.ids_at))
        in_parts = T.meta_var([View.of_words(scratch, at, parts * k) for at in places])
        lists = T.meta_var(in_parts if parts > 1 else (distances, ids))
        measure(scores)
        if tiling.stores_scores:
            stored = T.meta_var(View.of_words(scratch, layout.scores_at, vector_tiles * tile_n))
            chunk: T.let = T.cast(layout.chunk_tiles, "int32") * tile_m
            for iteration in T.serial(T.ceildiv(m, chunk)):
                count: T.let = T.min(chunk, m - iteration * chunk)
                multiply(scores, stored, iteration * chunk, count)
                select(stored, lists, iteration * chunk, count)
        else:
            stream(scores, lists)
        if parts > 1:
            merge(lists, (distances, ids))

    return entry(main, workload, config.early_start, ["scratch"])
