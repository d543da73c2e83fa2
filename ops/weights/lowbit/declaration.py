"""An element of a low-bit weight, in TensorIR."""

from functools import reduce
from operator import or_
from typing import Any

from tvm.script import tirx as T

from tuner.ops.tir import expressions
from tuner.ops.tir.expressions import as_float, rounded
from tuner.ops.weights.lowbit.format import BLOCK_COLUMNS, BLOCK_ROWS, THREADS, LowBitFormat


def element(w: Any, row: Any, column: Any, format: LowBitFormat) -> Any:
    """Its value in fp32, after the rounding to x's type."""

    def bytes_at(first: Any, count: int = 1) -> Any:
        own = (w[row // BLOCK_ROWS, column // BLOCK_COLUMNS, first + at] for at in range(count))
        return reduce(or_, ((T.cast(b, "int32") & 0xFF) << 8 * at for at, b in enumerate(own)))

    pair, half = row % BLOCK_ROWS // 16 * 8 + row % 8, row % 16 // 8  # of a thread's two rows
    register = column % BLOCK_COLUMNS // 8 * 2 + half
    word, bit = register // format.per_word, register % format.per_word * format.bits
    thread = pair * 4 + column % 8 // 2
    code = bytes_at((word // 4 * THREADS + thread) * 16 + word % 4 * 4 + column % 2 * 2 + bit // 8)
    group = column % BLOCK_COLUMNS // format.group_size * BLOCK_ROWS + pair * 2 + half
    stored = bytes_at(format.scales_at + group * format.scale_bytes, format.scale_bytes)
    factor = bytes_at(format.factor_at, 4) if format.codes == "nvfp4" else None
    zero = bytes_at(format.zeros_at + group) if format.zero_points else 8
    value = code_value(code, T.cast(half * 4, "int32") if format.bits == 4 else 0, format)
    value = value - as_float(zero) if format.codes == "int4" else value
    return rounded(value * scale_value(stored, factor, format), format.dtype)


def code_value(word: Any, bit: Any, format: LowBitFormat) -> Any:
    """The value in fp32 of the code at a bit of an int32, before any zero point is taken off."""
    if format.element == "int8":
        return as_float(word << 24 - bit >> 24)
    code = word >> bit & 2**format.bits - 1
    if format.element == "fp4":
        return expressions.fp4_value(code, 0)
    return expressions.fp8_value(code) if format.element == "fp8" else as_float(code)


def scale_value(stored: Any, factor: Any, format: LowBitFormat) -> Any:
    """A group's scale in fp32, from its bits and those of any factor, each in an int32."""
    if format.codes == "nvfp4":
        return rounded(
            expressions.fp8_value(stored) * T.reinterpret("float32", factor), format.dtype
        )
    if format.dtype == "fp16":
        return as_float(T.reinterpret("float16", T.cast(stored, "uint16")))
    return T.reinterpret("float32", stored << (23 if format.codes == "mxfp4" else 16))
