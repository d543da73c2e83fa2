"""The GEMM in TensorIR."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import expressions
from tuner.ops.dtypes import DTYPES
from tuner.ops.expressions import as_float, matrix
from tuner.ops.gemm_options import BLOCK, GemmSpec


def declare(spec: GemmSpec) -> tirx.PrimFunc:
    """It names every operand that there can be. A scale of one element serves every row."""
    m, n, stored_k = (tirx.Var(name, "int64") for name in ("m", "n", "k"))
    k = stored_k * DTYPES[spec.dtype].per_element
    wide = "int32" if spec.whole_sums else "float32"

    def scales(handle: Any, name: str) -> Any:
        axes = range(2 if spec.blocked else 1)
        shape = tuple(tirx.Var(f"{name}_size{axis}", "int64") for axis in axes)
        strides = [tirx.Var(f"{name}_stride{axis}", "int64") for axis in axes]
        return matrix(handle, shape, "fp32", strides if spec.blocked else None)

    def widened(operand: Any, row: Any, r: Any, scale: Any, scale_row: Any) -> Any:
        if spec.dtype == "fp4":
            return expressions.fp4_doubled(operand[row, r // 2], r % 2)
        if spec.dtype != "fp8":
            return T.cast(operand[row, r], wide)
        value = expressions.fp8_value(operand[row, r])
        return value * scale[scale_row, r // BLOCK] if spec.blocked else value

    def finished(total: Any, i: Any, j: Any, bias: Any, x_scale: Any, w_scale: Any) -> Any:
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
        w = matrix(w_, (n, stored_k), spec.dtype)
        bias = matrix(bias_, (n,), spec.bias_dtype)
        x_scale = scales(x_scale_, "x_scale")
        w_scale = scales(w_scale_, "w_scale")
        y = matrix(y_, (m, n), spec.out_dtype)
        x32 = T.sblock_alloc_buffer((m, k), wide)
        w32 = T.sblock_alloc_buffer((n, k), wide)
        sums = T.sblock_alloc_buffer((m, n), wide)
        for i, r in T.grid(m, k):
            with T.sblock("widen_x"):
                vi, vr = T.axis.remap("SS", [i, r])
                x32[vi, vr] = widened(x, vi, vr, x_scale, vi)
        for j, r in T.grid(n, k):
            with T.sblock("widen_w"):
                vj, vr = T.axis.remap("SS", [j, r])
                w32[vj, vr] = widened(w, vj, vr, w_scale, vj // BLOCK)
        for i, j, r in T.grid(m, n, k):
            with T.sblock("product"):
                vi, vj, vr = T.axis.remap("SSR", [i, j, r])
                with T.init():
                    sums[vi, vj] = T.cast(0, wide)
                sums[vi, vj] += x32[vi, vr] * w32[vj, vr]
        for i, j in T.grid(m, n):
            with T.sblock("epilogue"):
                vi, vj = T.axis.remap("SS", [i, j])
                y[vi, vj] = finished(sums[vi, vj], vi, vj, bias, x_scale, w_scale)

    return main
