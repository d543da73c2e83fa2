"""The launch that quantises what a product with fp8 or int8 weights multiplies."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.low_precision import LARGEST
from tuner.ops.gemm.options import BLOCK
from tuner.ops.moe.options import ExpertsSpec
from tuner.ops.quantize_rows.options import SMALLEST_SCALE
from tuner.ops.tir.expressions import size_bits
from tuner.schedules.cuda.ptx import pdl, shuffles, vectors
from tuner.schedules.cuda.ptx.arithmetic import in_registers, instruction
from tuner.schedules.cuda.ptx.memory import View, address
from tuner.schedules.cuda.sm90.experts.routing import LANES, THREADS
from tuner.schedules.generic.lowering.machine import only_if

_SPAN = 32 * LANES  # columns that a warp loads at once
_ROW_LOADS = 4  # in flight, where a warp has a whole row


def quantize(
    source: Buffer | View,
    codes: View,
    scales: View,
    spec: ExpertsSpec,
    early_start: bool,
    places: Callable[[Expr], Iterable[Expr]] = lambda row: [row],
    last_end: Callable[[], Expr] | None = None,
) -> None:
    """Write each row's codes and scales at its `places`. Those from `last_end()` on are left.

    A warp has a row, which it reads twice, or two blocks of one. NaN makes its scale NaN.
    """
    shape: Expr = source.shape
    (rows, k), is_blocked = shape, spec.w_scale == "block"
    pieces, loads = (T.ceildiv(k, _SPAN), 1) if is_blocked else (1, _ROW_LOADS)

    @contextmanager
    def loaded() -> Iterator[list[tuple[Expr, list[Expr]]]]:
        """Yield some vectors, each with its column."""
        start = piece * _SPAN
        with T.serial(start, start + _SPAN if is_blocked else k, step=loads * _SPAN) as first:
            words = T.alloc_local((loads, 4), "uint32")
            columns = [first + at * _SPAN + lane * LANES for at in range(loads)]
            for at, column in enumerate(columns):
                vectors.load(words, at, address(source, row, column), column < k)
            yield [
                (column, [vectors.value(words, at, own, spec.dtype) for own in range(LANES)])
                for at, column in enumerate(columns)
            ]

    with T.attr({"tirx.device_entry": True}):
        block = T.cta_id([T.ceildiv(rows * pieces, THREADS // 32)])
        index, lane = block * (THREADS // 32) + T.warp_id([THREADS // 32]), T.lane_id([32])
        row, piece = in_registers([T.truncdiv(index, pieces), T.truncmod(index, pieces)], "int32")
        pdl.wait_and_launch_dependents(early_start)
        with only_if(row < (last_end() if last_end else rows)):
            (largest,) = in_registers([0], "int32")
            with loaded() as held:
                sizes = (size_bits(value) for _, values in held for value in values)
                T.buffer_store(largest.source, reduce(T.max, sizes, largest), [0])
            shuffles.warp_reduce(largest.source, BLOCK // LANES if is_blocked else 32, T.max)
            own = T.reinterpret("float32", largest) / T.float32(LARGEST[spec.w_dtype])
            least = T.float32(SMALLEST_SCALE)
            (scale,) = in_registers([T.Select(own < least, least, own)], "float32")
            (inverse,) = in_registers([T.float32(1) / scale], "float32")
            with loaded() as held:
                for column, values in held:
                    words = _codes([value * inverse for value in values], spec.w_dtype)
                    with only_if(column < k):
                        for place in places(row):
                            T.evaluate(
                                T.ptx["st.global.v2.b32"](address(codes, place, column), *words)
                            )
                            with only_if(column % BLOCK == 0 if is_blocked else column == 0):
                                to = address(scales, place, column // BLOCK)
                                T.evaluate(T.ptx["st.global.f32"](to, scale))


def _codes(ratios: list[Expr], dtype: str) -> list[Expr]:
    """The nearest codes, four in each word."""
    if dtype == "int8":
        parts = [instruction("cvt.rni.sat.s8.f32", own, dtype="int32") & 0xFF for own in ratios]
    else:
        pairs = zip(ratios[1::2], ratios[::2], strict=True)
        parts = [instruction("cvt.rn.satfinite.e4m3x2.f32", *own, dtype="uint16") for own in pairs]
    count = len(parts) // 2
    shifted = [
        T.cast(own, "uint32") << T.uint32(at % count * 32 // count) for at, own in enumerate(parts)
    ]
    return in_registers([reduce(or_, shifted[at : at + count]) for at in (0, count)], "uint32")
