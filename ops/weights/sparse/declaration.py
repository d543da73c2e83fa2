"""An element of a sparse weight, in TensorIR."""

from typing import Any

from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.tir import expressions
from tuner.ops.tir.expressions import as_float
from tuner.ops.weights.sparse import format as sparse_format
from tuner.ops.weights.sparse.format import BLOCK_ROWS
from tuner.ops.weights.sparse.patterns import step_k


def element(w: Any, row: Any, column: Any, dtype: str) -> Any:
    """The value at a lifted column: an int32 for int8, and otherwise an fp32."""
    return _value_of(_packed_bits(w, row, column, dtype), dtype)


def _packed_bits(w: Any, row: Any, column: Any, dtype: str) -> Any:
    """The bits at a lifted column of a sparse weight, as an int32."""
    block, bits = sparse_format.block_of(dtype), DTYPES[dtype].bits
    window, lane = column % step_k(dtype) // 4, T.cast(column % 4, "int32")

    def byte(at: Any) -> Any:
        return T.cast(w[row // BLOCK_ROWS, column // step_k(dtype), at], "int32") & 0xFF

    def value(slot: int) -> Any:
        strip, place = window * 2 // block.strip_values, window * 2 % block.strip_values
        at = (strip * BLOCK_ROWS + row % BLOCK_ROWS) * block.strip_bytes + place * bits // 8
        if bits == 16:
            return byte(at + 2 * slot) | byte(at + 2 * slot + 1) << 8
        return byte(at + slot) if bits == 8 else byte(at) >> 4 * slot & 15

    both = byte(block.metadata_at + row % BLOCK_ROWS * block.metadata_bytes + window // 2)
    metadata = both >> T.cast(window % 2 * 4, "int32")
    second = T.Select(metadata >> 2 & 3 == lane, value(1), 0)
    return T.Select(metadata & 3 == lane, value(0), second)


def _value_of(bits: Any, dtype: str) -> Any:
    if dtype == "bf16":
        return T.reinterpret("float32", bits << 16)
    if dtype == "fp16":
        return as_float(T.reinterpret("float16", T.cast(bits, "uint16")))
    if dtype == "int8":
        return (bits ^ 0x80) - 0x80
    return expressions.fp8_value(bits) if dtype == "fp8" else expressions.fp4_value(bits, 0)
