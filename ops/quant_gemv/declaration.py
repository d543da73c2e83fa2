"""The operators on a quantised weight in TensorIR.

A row of w is indexed by its panel and its lane, and a column by its step and its place in that.
Schedules compute the blocks `codes`, `scales` and `offsets` where they are used.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Workload
from tuner.ops.quant_gemv import decode
from tuner.ops.quant_gemv.reference import X_GROUP, X_WORDS, format_of
from tuner.ops.tir.blocks import grid_block, opaque_block, reduce_block, write_block
from tuner.ops.tir.expressions import as_float, size_bits
from tuner.ops.tir.parameters import parameter, prim_func, scratch_parameter, size_vars
from tuner.ops.weights.ggml.formats import PANEL, Format

_SCALE, _SUMS = 8, 9  # among a group's `X_WORDS`


@dataclass(frozen=True)
class Dot:
    """`add(start, codes, xs)` adds the products of the bytes in two lists of words to an int32."""

    add: Callable[[Any, Sequence[Any], Sequence[Any]], Any]
    unsigned: bool = False  # whether it reads the codes' bytes as unsigned


def _add_bytes(start: Any, codes: Sequence[Any], xs: Sequence[Any]) -> Any:
    pairs = zip(codes, xs, strict=True)
    byte = decode.signed_byte
    return sum((byte(code, at) * byte(x, at) for code, x in pairs for at in range(4)), start)


def part_of(format: Format) -> int:
    """The number of columns whose products are summed as integers, since they share every scale."""
    return min(format.group, X_GROUP)


def decoding_blocks(format: Format) -> tuple[str, ...]:
    return ("codes", "scales", "offsets")[: 2 + (format.dmin_at is not None)]


def _decoded(format: Format, w: Any, panels: Any, flip: int = 0) -> tuple[Any, Any, Any]:
    """Declare the decoded codes, scales and any offsets, indexed by [panel, step, place, lane]."""

    def block(name: str, dtype: str, span: int, value: Callable[[Any, Any], Any]) -> Any:
        shape = panels, w.shape[1], T.int64(format.step // span), T.int64(PANEL)
        into = T.sblock_alloc_buffer(shape, dtype)
        with grid_block(name, *shape) as axes:
            panel, step, place, lane = axes
            last = T.min(panel, w.shape[0] - 1)
            T.buffer_store(into, value(lambda at: w[last, step, at, lane], place), axes)
        return into

    def factors(name: str, at: Callable[..., Any]) -> Any:
        span = part_of(format)
        return block(name, "float32", span, lambda words, place: at(format, words, place * span))

    return (
        block("codes", "int32", 4, lambda words, at: decode.code_word(format, words, at) ^ flip),
        factors("scales", decode.scale_at),
        None if format.dmin_at is None else factors("offsets", decode.offset_at),
    )


def _quantise(format: Format, x: Any, kept: Any, kept_bytes: Any, zero: int) -> None:
    """Beside its codes and its scale, a group keeps what the sum of each part's codes adds."""
    part = part_of(format)
    with grid_block("quantise", *kept.shape[:2]) as (i, group):
        T.reads(x[i, 0 : x.shape[1]])
        T.writes(kept[i, group, 0:X_WORDS])
        # A group that only pads the last step repeats the one before, against weights of zero.
        first, width = T.min(group * X_GROUP, x.shape[1] - X_GROUP), T.int64(X_GROUP)
        values = T.sblock_alloc_buffer((width,), "float32")
        write_block("values", width, values, (), lambda r: as_float(x[i, first + r]))
        lowest = T.min_value("int32")
        largest = reduce_block("largest", width, lambda r: size_bits(values[r]), T.max, lowest)
        codes = T.sblock_alloc_buffer((width,), "int32")
        write_block("rounded", width, codes, (), lambda r: decode.x_code(values[r], largest))
        write_block("bytes", width, kept_bytes, (i, group), lambda r: T.cast(codes[r], "int8"))
        words = [T.reinterpret("int32", decode.x_scale(largest))]

        def code(first: int, r: Any) -> Any:
            return codes[first + r]

        for at in range(0, X_GROUP, part):
            extent, term = T.int64(part), partial(code, at)
            total = reduce_block(f"sum_{at}", extent, term, operator.add, T.int32(0))
            words.append(total * -zero if zero else T.reinterpret("int32", as_float(total)))
        with T.sblock("factors"):
            for at, word in enumerate(words):
                T.buffer_store(kept, word, [i, group, _SCALE + at])


def declare_gemv(
    workload: Workload, tile_m: int = 1, tile_panels: int = 1, own_dot: Dot | None = None
) -> tirx.PrimFunc:
    """Rows and panels are padded to whole tiles, by repeating the last."""
    format, dtype = format_of(workload), workload.dtype
    dot, scratch = own_dot or Dot(_add_bytes), own_dot is not None  # only templates have scratch
    m, n, k, stored_panels, steps = size_vars("m", "n", "k", "panels", "steps")
    rows = T.ceildiv(m, tile_m) * tile_m
    panels = T.ceildiv(stored_panels, tile_panels) * tile_panels
    part, groups = part_of(format), format.step // X_GROUP
    flips = dot.unsigned and format.codes.flip
    zero = format.codes.zero if flips else decode.zero_of(format)

    def stages(x: Any, w: Any, y: Any, memory: Any) -> None:
        shape = m, steps * groups, T.int64(X_WORDS)
        if scratch:
            kept = T.decl_buffer(shape, "int32", memory.data, align=16)
        else:
            kept = T.sblock_alloc_buffer(shape, "int32")
        kept_bytes = T.decl_buffer((*shape[:2], 4 * shape[2]), "int8", kept.data)
        _quantise(format, x, kept, kept_bytes, zero)
        codes, scales, offsets = _decoded(format, w, panels, -0x7F7F7F80 if flips else 0)

        def term(i: Any, panel: Any, lane: Any, step: Any, place: Any) -> Any:
            def of_x(at: Any) -> Any:
                return kept[T.min(i, m - 1), step * groups + place * part // X_GROUP, at]

            within, count = place % (X_GROUP // part), part // 4
            total = dot.add(
                of_x(_SUMS + within) if zero else T.int32(0),
                [codes[panel, step, place * count + at, lane] for at in range(count)],
                [of_x(within * count + at) for at in range(count)],
            )
            value = scales[panel, step, place, lane] * as_float(total)
            if offsets is not None:
                code_sum = T.reinterpret("float32", of_x(_SUMS + within))
                value += offsets[panel, step, place, lane] * code_sum
            return value * T.reinterpret("float32", of_x(_SCALE))

        acc = T.sblock_alloc_buffer((rows, panels, T.int64(PANEL)), "float32")
        with grid_block("product", *acc.shape, reduced=[steps, format.step // part]) as axes:
            with T.init():
                T.buffer_store(acc, T.float32(0), axes[:3])
            T.buffer_store(acc, acc[axes[0], axes[1], axes[2]] + term(*axes), axes[:3])
        with grid_block("store", *acc.shape) as (i, panel, lane):
            column = panel * PANEL + lane
            with T.If(T.And(i < m, column < n)), T.Then():
                value = T.cast(acc[i, panel, lane], DTYPES[dtype].long_name)
                T.buffer_store(y, value, [i, column])

    @prim_func
    def main() -> None:
        x = parameter("x", (m, k), dtype)
        w = parameter("w", (stored_panels, steps, format.words, PANEL), "int32")
        y = parameter("y", (m, n), dtype)
        memory = scratch_parameter(align=16) if scratch else None
        with opaque_block("root"):
            stages(x, w, y, memory)

    return main


def declare(op: Operator, workload: Workload) -> tirx.PrimFunc:
    return declare_gemv(workload) if op.name == "quant_gemv" else declare_values(workload)


def declare_values(workload: Workload) -> tirx.PrimFunc:
    format, dtype = format_of(workload), workload.dtype
    n, k, panels, steps = size_vars("n", "k", "panels", "steps")

    def stages(w: Any, values: Any) -> None:
        codes, scales, offsets = _decoded(format, w, panels)
        with grid_block("values", panels, steps, PANEL, format.step) as (panel, step, lane, at):
            row, column = panel * PANEL + lane, step * format.step + at
            place = at // part_of(format)
            code = decode.signed_byte(codes[panel, step, at // 4, lane], at % 4)
            value = scales[panel, step, place, lane] * as_float(code - decode.zero_of(format))
            if offsets is not None:
                value += offsets[panel, step, place, lane]
            # By whole groups, so that a vector of columns passes or fails as one.
            with T.If(T.And(row < n, column // X_GROUP < k // X_GROUP)), T.Then():
                T.buffer_store(values, T.cast(value, DTYPES[dtype].long_name), [row, column])

    @prim_func
    def main() -> None:
        w = parameter("w", (panels, steps, format.words, PANEL), "int32")
        values = parameter("values", (n, k), dtype)
        with opaque_block("root"):
            stages(w, values)

    return main
