"""The CPU GEMM for low-bit weights, which reads the blocks that are laid out for wgmma."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from operator import add
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.gemm.declaration import later_parameters, rows_of_w, w_parameters
from tuner.ops.gemm.epilogue import epilogue_of
from tuner.ops.gemm.options import spec_of
from tuner.ops.tir.blocks import block_buffer, opaque_block
from tuner.ops.tir.epilogue import store_results
from tuner.ops.tir.parameters import parameter, prim_func, size_vars
from tuner.ops.weights.lowbit.format import BLOCK_ROWS, THREADS
from tuner.schedules.common import polynomials
from tuner.schedules.cpu.gemm.lowbit.config import LANES, LowBitConfig
from tuner.schedules.cpu.gemm.lowbit.decoding import (
    PLACES,
    Lanes,
    decoded,
    fill,
    growth,
    in_place_order,
    numbers,
    spread,
    viewed,
)
from tuner.schedules.cpu.simd import prefetch
from tuner.schedules.device import Device


def trace(config: LowBitConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    spec, tile_m, tile_n = spec_of(workload), config.tile_m, config.tile_n
    format, epilogue, parts = spec.low_bit, epilogue_of(spec), spec.w_parts
    assert format
    (m, k, blocks, steps), n = size_vars("m", "k", "blocks", "steps"), rows_of_w(spec, "int64")
    vectors, row_tiles = PLACES // format.per_word, T.ceildiv(m, tile_m)

    def copy_x(x: Any, copy: Any, i: Any, step: Any) -> None:
        places = in_place_order(lambda c: x[T.min(i, m - 1), c], step, k, format)
        for place, columns in enumerate(places):
            spread(copy, [i // tile_m, step, place, i % tile_m], columns)

    def multiply(words: Lanes, x: Callable[..., Any], acc: Any, row: Any, of_rows: Any) -> None:
        """Add a block's part to two rows of `acc`, of which `row` is the first."""
        tile = block_buffer("float32", 2, tile_m, LANES)
        with T.unroll(2) as half, T.unroll(tile_m) as i:
            fill(tile, [half, i], lambda lane: acc[row + half, i, lane])
        for place, half in product(range(PLACES), range(2)):
            values = decoded(words, place, half, of_rows(row % tile_n + half), format)
            with T.unroll(tile_m) as i, T.vectorized(T.int64(LANES)) as lane:
                total = tile[half, i, lane] + values[lane] * x(place, i, lane)
                T.buffer_store(tile, total, [half, i, lane])
        with T.unroll(2) as half, T.unroll(tile_m) as i:
            fill(acc, [row + half, i], lambda lane: tile[half, i, lane])

    def finish(acc: Any, given: dict[str, Any], first_i: Any, first_row: Any) -> None:
        totals = block_buffer("float32", tile_m, tile_n * parts)
        with T.grid(parts, tile_n // 16, 8, 2, tile_m) as (part, warp, pair, half, i):
            row, four = part * tile_n + warp * 16 + pair * 2 + half, block_buffer("float32", 4)
            fill(four, [], lambda at: reduce(add, (acc[row, i, 4 * v + at] for v in range(4))), 4)
            total = (four[0] + four[2]) + (four[1] + four[3])
            total *= T.float32(growth(format))
            T.buffer_store(totals, total, [i, (warp * 16 + half * 8 + pair) * parts + part])
        span = epilogue.span
        with T.grid(T.int64(tile_m), T.int64(tile_n * parts // span)) as (i, j):
            column = first_row * parts // span + j
            with T.If(tirx.all(first_i + i < m, column * span < n)), T.Then():
                store_results(
                    epilogue, given, first_i + i, column, lambda at: totals[i, j * span + at]
                )

    def task(ws: Sequence[Any], copy: Any, given: dict[str, Any], index: Any) -> None:
        row_tile, first_row = T.Bind(index % row_tiles), T.Bind(index // row_tiles * tile_n)
        block, first = first_row // BLOCK_ROWS, first_row % BLOCK_ROWS
        acc = block_buffer("float32", parts * tile_n, tile_m, LANES)
        with T.grid(parts * tile_n, tile_m) as place:
            fill(acc, place, lambda _: T.float32(0))
        with T.serial(steps) as step:
            for part, w in enumerate(ws):
                with opaque_block("block"):
                    add_block(w, copy, acc, (block, step, first), row_tile, part)
        finish(acc, given, row_tile * tile_m, first_row)

    def add_block(w: Any, copy: Any, acc: Any, where: Any, row_tile: Any, part: int) -> None:
        block, step, first = where
        of_rows, words = numbers(w, (block, step), first, tile_n, format), viewed(w, 4)
        with T.serial(T.int64(tile_n // 2)) as pair, opaque_block("pair"):
            at = (first // 2 + pair) * LANES
            for vector in range(vectors * config.prefetch):
                T.evaluate(prefetch.hint(words[block, step + 1, at + vector * THREADS * 4], 1))
            multiply(
                lambda word: words[block, step, at + word],
                lambda *place: copy[(row_tile, step, *place)],
                acc, part * tile_n + pair * 2, of_rows,
            )  # fmt: skip

    @prim_func
    def main() -> None:
        x = parameter("x", (m, k), spec.x_dtype)
        ws = w_parameters(spec, (blocks, steps, format.nbytes), "int8")
        given = later_parameters(spec, m, n)
        with opaque_block("root"):
            copy = block_buffer("float32", row_tiles, steps, PLACES, tile_m, LANES)
            rows = T.parallel if tile_m > 1 else T.serial
            with rows(row_tiles * tile_m) as i, T.serial(steps) as step, opaque_block("copy"):
                copy_x(x, copy, i, step)
            tasks = row_tiles * T.ceildiv(n // parts, tile_n)
            with T.parallel(tasks) as index, opaque_block("task"):
                task(ws, copy, given, index)

    return polynomials.expanded(main)
