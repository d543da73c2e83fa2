"""The GEMM in TensorIR."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import BLOCK, GemmSpec
from tuner.ops.tir import expressions
from tuner.ops.tir.expressions import as_float, matrix
from tuner.ops.weights.ggml.formats import PANEL
from tuner.ops.weights.prepacked.format import per_word
from tuner.ops.weights.sparse import format as sparse_format
from tuner.ops.weights.sparse.format import BLOCK_ROWS
from tuner.ops.weights.sparse.patterns import step_k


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


def _element(operand: Any, row: Any, column: Any, dtype: str) -> Any:
    """Of a plain matrix or a prepacked one."""
    if len(operand.shape) == 2:
        return operand[row, column]
    count = per_word(dtype)
    return operand[row // PANEL, column // count, row % PANEL * count + column % count]


def _value_of(bits: Any, dtype: str) -> Any:
    if dtype == "bf16":
        return T.reinterpret("float32", bits << 16)
    if dtype == "fp16":
        return as_float(T.reinterpret("float16", T.cast(bits, "uint16")))
    if dtype == "int8":
        return (bits ^ 0x80) - 0x80
    return expressions.fp8_value(bits) if dtype == "fp8" else expressions.fp4_doubled(bits, 0)


def scales(spec: GemmSpec, handle: Any, name: str) -> Any:
    axes = range(2 if spec.blocked else 1)
    shape = tuple(tirx.Var(f"{name}_size{axis}", "int64") for axis in axes)
    strides = [tirx.Var(f"{name}_stride{axis}", "int64") for axis in axes]
    return matrix(handle, shape, "fp32", strides if spec.blocked else None)


def finished(
    spec: GemmSpec, total: Any, i: Any, j: Any, bias: Any, x_scale: Any, w_scale: Any
) -> Any:
    if spec.out_dtype == "int32":
        return total
    value = as_float(total) * T.float32(0.25) if spec.dtype == "fp4" else as_float(total)
    for operand, scale, at in (("x", x_scale, i), ("w", w_scale, j)):
        if spec.scales_result(operand):
            value *= scale[T.min(at, scale.shape[0] - 1)]
    if spec.bias:
        value += as_float(bias[j])
    value = expressions.activate(value, spec.activation)
    return T.cast(value, DTYPES[spec.out_dtype].long_name)


def declare(spec: GemmSpec) -> tirx.PrimFunc:
    """It names every operand that there can be. A scale of one element serves every row.

    With a sparse weight, the sum runs over the lifted K.
    """
    m, n, stored_k, blocks, steps = (
        tirx.Var(name, "int64") for name in ["m", "n", "k", "blocks", "steps"]
    )
    x_k = stored_k * DTYPES[spec.dtype].per_element
    w_shape: tuple[Any, ...] = (n, stored_k)
    k, w_dtype = x_k, spec.dtype
    if spec.sparse:
        k, w_dtype = steps * step_k(spec.dtype), "int8"
        w_shape = (blocks, steps, sparse_format.block_of(spec.dtype).nbytes)
    if spec.prepacked:
        w_shape = (blocks, steps, PANEL * per_word(spec.dtype))
    wide = "int32" if spec.whole_sums else "float32"

    def widened(operand: Any, row: Any, r: Any, scale: Any, scale_row: Any) -> Any:
        stored = _element(operand, row, r // DTYPES[spec.dtype].per_element, spec.dtype)
        if spec.dtype == "fp4":
            return expressions.fp4_doubled(stored, r % 2)
        if spec.dtype != "fp8":
            return T.cast(stored, wide)
        value = expressions.fp8_value(stored)
        return value * scale[scale_row, r // BLOCK] if spec.blocked else value

    def source(r: Any) -> Any:
        """x is narrower than the lifted K unless it comes lifted."""
        return T.Select(x_k < k, spec.pattern.source(r), r) if spec.pattern.slides else r

    def x_value(x: Any, i: Any, r: Any, scale: Any) -> Any:
        if not spec.sparse:
            return widened(x, i, r, scale, i)
        inside = widened(x, i, T.min(source(r), x_k - 1), scale, i)
        return T.Select(source(r) < x_k, inside, T.cast(0, wide))

    def w_value(w: Any, j: Any, r: Any, scale: Any) -> Any:
        if not spec.sparse:
            return widened(w, j, r, scale, j // BLOCK)
        value = _value_of(_packed_bits(w, j, r, spec.dtype), spec.dtype)
        if spec.blocked:
            return value * scale[j // BLOCK, T.min(source(r), x_k - 1) // BLOCK]
        return value

    @T.prim_func(s_tir=True)
    def main(
        x_: T.handle,
        w_: T.handle,
        bias_: T.handle,
        x_scale_: T.handle,
        w_scale_: T.handle,
        y_: T.handle,
    ) -> None:
        T.func_attr({"tirx.noalias": True})  # lets LLVM keep a tile of sums in registers
        x = matrix(x_, (m, stored_k), spec.dtype)
        w = matrix(w_, w_shape, w_dtype)
        bias = matrix(bias_, (n,), spec.bias_dtype)
        x_scale = scales(spec, x_scale_, "x_scale")
        w_scale = scales(spec, w_scale_, "w_scale")
        y = matrix(y_, (m, n), spec.out_dtype)
        x32 = T.sblock_alloc_buffer((m, k), wide)
        w32 = T.sblock_alloc_buffer((n, k), wide)
        sums = T.sblock_alloc_buffer((m, n), wide)
        for i, r in T.grid(m, k):
            with T.sblock("dequantize_x"):
                vi, vr = T.axis.remap("SS", [i, r])
                x32[vi, vr] = x_value(x, vi, vr, x_scale)
        for j, r in T.grid(n, k):
            with T.sblock("dequantize_w"):
                vj, vr = T.axis.remap("SS", [j, r])
                w32[vj, vr] = w_value(w, vj, vr, w_scale)
        for i, j, r in T.grid(m, n, k):
            with T.sblock("product"):
                vi, vj, vr = T.axis.remap("SSR", [i, j, r])
                with T.init():
                    sums[vi, vj] = T.cast(0, wide)
                sums[vi, vj] += x32[vi, vr] * w32[vj, vr]
        for i, j in T.grid(m, n):
            with T.sblock("epilogue"):
                vi, vj = T.axis.remap("SS", [i, j])
                y[vi, vj] = finished(spec, sums[vi, vj], vi, vj, bias, x_scale, w_scale)

    return main
