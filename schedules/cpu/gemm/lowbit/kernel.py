"""The CPU GEMM for low-bit weights, which reads the blocks that are laid out for wgmma.

Sixteen neighbouring words of a block have the codes of two rows. Each place in those words is a
vector of one row's columns, so x is first copied in the order of the places.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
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
from tuner.ops.tir.expressions import as_float, rounded
from tuner.ops.tir.parameters import parameter, prim_func, size_vars
from tuner.ops.weights.lowbit.declaration import code_value, scale_value
from tuner.ops.weights.lowbit.format import BLOCK_COLUMNS, BLOCK_ROWS, THREADS, LowBitFormat
from tuner.schedules.common import polynomials
from tuner.schedules.cpu.gemm.lowbit.config import LANES, LowBitConfig
from tuner.schedules.cpu.simd import prefetch
from tuner.schedules.device import Device

Lanes = Callable[[Any], Any]  # a value for each lane, or for each group
_PLACES = BLOCK_COLUMNS // LANES
_SHRINK = 2.0**-16


def _column(place: int, lane: Any, format: LowBitFormat) -> Any:
    """The column of a block that a lane has, at a place."""
    (vector, rest), eights = divmod(place, format.per_word), format.per_word // 2
    return ((vector * 4 + lane % 4) * eights + rest // 2) * 8 + lane // 4 * 2 + rest % 2


def _shrinks(format: LowBitFormat) -> bool:
    """Whether values are rounded to 2^-16 of themselves, which the sums later make up for."""
    return format.dtype == "bf16" and format.codes != "mxfp4"


def _fill(into: Any, at: Sequence[Any], value: Lanes, lanes: int = LANES) -> None:
    with T.vectorized(T.int64(lanes)) as lane:
        T.buffer_store(into, value(lane), [*at, lane])


def _spread(into: Any, at: Sequence[Any], values: Sequence[Any]) -> None:
    """Store a vector of values that need not lie side by side."""
    whole = T.Ramp(T.int64(0), T.int64(1), len(values))
    T.buffer_store(into, T.Shuffle(values, [*range(len(values))]), [*at, whole])


def _vector(value: Lanes) -> Any:
    made = block_buffer("float32", LANES)
    _fill(made, [], value)
    return made


def _decoded(words: Lanes, place: int, half: int, of_groups: list[Lanes], format: Any) -> Any:
    """One row's values at a place. `of_groups` has its scales, and then any zero points."""
    groups = [_column(place, lane, format) // format.group_size for lane in range(LANES)]
    scale, *zero = numbers = [block_buffer("float32", LANES) for _ in of_groups]
    for into, source in zip(numbers, of_groups, strict=True):
        _spread(into, [], [*map(source, groups)])
    vector, rest = divmod(place, format.per_word)
    bit = rest % 2 * 16 + (rest // 2 * 2 + half) * format.bits

    def scaled(lane: Any) -> Any:
        code = code_value(words(vector * THREADS * 4 + lane), bit, format)
        if format.codes == "int4":
            code -= zero[0][lane] if zero else T.float32(8)
        return code * scale[lane]

    exact = _vector(scaled)
    if _shrinks(format):  # the sum has no room for more than a bf16's bits of the smaller term
        both = _vector(lambda lane: exact[lane] * T.float32(_SHRINK) + exact[lane])
        return _vector(lambda lane: both[lane] - exact[lane])
    return (
        exact
        if format.codes == "mxfp4"
        else _vector(lambda lane: rounded(exact[lane], format.dtype))
    )


def trace(config: LowBitConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    spec, tile_m, tile_n = spec_of(workload), config.tile_m, config.tile_n
    format, epilogue, parts = spec.low_bit, epilogue_of(spec), spec.w_parts
    assert format
    (m, k, blocks, steps), n = size_vars("m", "k", "blocks", "steps"), rows_of_w(spec, "int64")
    vectors, row_tiles = _PLACES // format.per_word, T.ceildiv(m, tile_m)

    def copy_x(x: Any, copy: Any, i: Any, step: Any) -> None:
        own, first = block_buffer("float32", BLOCK_COLUMNS), step * BLOCK_COLUMNS
        with T.If(first + BLOCK_COLUMNS <= k):
            with T.Then():
                _fill(own, [], lambda c: as_float(x[T.min(i, m - 1), first + c]), BLOCK_COLUMNS)
            with T.Else(), T.serial(T.int64(BLOCK_COLUMNS)) as c:
                value = as_float(x[T.min(i, m - 1), T.min(first + c, k - 1)])
                T.buffer_store(own, T.Select(first + c < k, value, T.float32(0)), [c])
        for place in range(_PLACES):
            columns = [own[_column(place, lane, format)] for lane in range(LANES)]
            _spread(copy, [i // tile_m, step, place, i % tile_m], columns)

    def numbers(w: Any, block: Any, step: Any, first: Any) -> Callable[[Any], list[Lanes]]:
        """Decode the scales and any zero points of a task's rows."""
        scales, zeros = (block_buffer("float32", format.groups, tile_n) for _ in range(2))

        def stored(byte: int, size: int, index: Any) -> Any:
            kind = "int32" if size == 4 else f"uint{8 * size}"
            view = T.decl_buffer((blocks, steps, format.nbytes // size), kind, w.data, align=1)
            return lambda at: T.cast(view[block, step, byte // size + index + at], "int32")

        factor = stored(format.factor_at, 4, 0)(0) if format.codes == "nvfp4" else None
        with T.serial(format.groups) as group:
            scale = stored(format.scales_at, format.scale_bytes, group * BLOCK_ROWS + first)
            _fill(scales, [group], lambda at: scale_value(scale(at), factor, format), tile_n)
            if format.zero_points:
                zero = stored(format.zeros_at, 1, group * BLOCK_ROWS + first)
                _fill(zeros, [group], lambda at: as_float(zero(at)), tile_n)
        used = (scales, zeros)[: 1 + format.zero_points]
        return lambda row: [partial(lambda own, group: own[group, row], own) for own in used]

    def multiply(words: Lanes, x: Callable[..., Any], acc: Any, row: Any, of_rows: Any) -> None:
        """Add a block's part to two rows of `acc`, of which `row` is the first."""
        tile = block_buffer("float32", 2, tile_m, LANES)
        with T.unroll(2) as half, T.unroll(tile_m) as i:
            _fill(tile, [half, i], lambda lane: acc[row + half, i, lane])
        for place, half in product(range(_PLACES), range(2)):
            values = _decoded(words, place, half, of_rows(row % tile_n + half), format)
            with T.unroll(tile_m) as i, T.vectorized(T.int64(LANES)) as lane:
                total = tile[half, i, lane] + values[lane] * x(place, i, lane)
                T.buffer_store(tile, total, [half, i, lane])
        with T.unroll(2) as half, T.unroll(tile_m) as i:
            _fill(acc, [row + half, i], lambda lane: tile[half, i, lane])

    def finish(acc: Any, given: dict[str, Any], first_i: Any, first_row: Any) -> None:
        totals = block_buffer("float32", tile_m, tile_n * parts)
        with T.grid(parts, tile_n // 16, 8, 2, tile_m) as (part, warp, pair, half, i):
            row, four = part * tile_n + warp * 16 + pair * 2 + half, block_buffer("float32", 4)
            _fill(four, [], lambda at: reduce(add, (acc[row, i, 4 * v + at] for v in range(4))), 4)
            total = (four[0] + four[2]) + (four[1] + four[3])
            total *= T.float32(1 / _SHRINK if _shrinks(format) else 1)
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
            _fill(acc, place, lambda _: T.float32(0))
        with T.serial(steps) as step:
            for part, w in enumerate(ws):
                with opaque_block("block"):
                    add_block(w, copy, acc, (block, step, first), row_tile, part)
        finish(acc, given, row_tile * tile_m, first_row)

    def add_block(w: Any, copy: Any, acc: Any, where: Any, row_tile: Any, part: int) -> None:
        (block, step, first), of_rows = where, numbers(w, *where)
        words = T.decl_buffer((blocks, steps, format.nbytes // 4), "int32", w.data, align=1)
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
            copy = block_buffer("float32", row_tiles, steps, _PLACES, tile_m, LANES)
            rows = T.parallel if tile_m > 1 else T.serial
            with rows(row_tiles * tile_m) as i, T.serial(steps) as step, opaque_block("copy"):
                copy_x(x, copy, i, step)
            tasks = row_tiles * T.ceildiv(n // parts, tile_n)
            with T.parallel(tasks) as index, opaque_block("task"):
                task(ws, copy, given, index)

    return polynomials.expanded(main)
