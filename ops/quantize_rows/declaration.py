"""Row quantisation in TensorIR."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.low_precision import LARGEST
from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Workload
from tuner.ops.quantize_rows.options import SMALLEST_SCALE, QuantizeSpec
from tuner.ops.tir.expressions import as_float, nearest_code, size_bits
from tuner.ops.tir.parameters import parameter, size_vars
from tuner.ops.weights.sparse.patterns import PATTERNS


def scale_for(largest_bits: Any, out_dtype: str) -> Any:
    """The scale of values whose largest `size_bits` is this."""
    scale = T.reinterpret("float32", largest_bits) / T.float32(LARGEST[out_dtype])
    return T.Select(scale < T.float32(SMALLEST_SCALE), T.float32(SMALLEST_SCALE), scale)


def declare(op: Operator, workload: Workload) -> tirx.PrimFunc:
    """A given scale of one element serves every row."""
    spec = QuantizeSpec.of(workload)
    names = ("m", "k", "stored_k", "given", "groups", "row_stride", "group_stride")
    m, k, stored_k, given, stored_groups, *strides = size_vars(*names)
    per_byte = DTYPES[spec.out_dtype].per_element
    size = T.int64(spec.group_size) if spec.group_size else k
    groups = (k + size - 1) // size if spec.group_size else T.int64(1)

    def value(x: Any, i: Any, column: Any) -> Any:
        if not spec.lifts:
            return as_float(x[i, column])
        return as_float(x[i, T.min(PATTERNS[spec.lift].source(column), k - 1)])

    def byte(x: Any, i: Any, first: Any, scale: Any) -> Any:
        # Not through a `Let`, inside which TVM reads a bf16's bits as an integer.
        ratios = (value(x, i, first + at) / scale for at in range(per_byte))
        codes = [nearest_code(ratio, spec.out_dtype) for ratio in ratios]
        packed = codes[0] + codes[1] * 16 if per_byte == 2 else codes[0]
        if spec.lifts:
            packed = T.Select(PATTERNS[spec.lift].source(first) < k, packed, 0)
        return T.cast(packed, DTYPES[spec.out_dtype].kernel_name)

    @T.prim_func(s_tir=True)
    def main() -> None:
        T.func_attr({"tirx.noalias": True})
        x = parameter("x", (m, k), spec.dtype)
        scale = parameter("scale", (given,), "fp32")
        codes = parameter("codes", (m, stored_k), spec.out_dtype)
        scales = parameter("scales", (m, stored_groups), "fp32", strides)
        for i, g in T.grid(m, groups):
            with T.sblock("group"):
                vi, vg = T.axis.remap("SS", [i, g])
                largest = T.sblock_alloc_buffer((1,), "int32")
                first = T.meta_var(vg * size)
                if spec.computes_scale:
                    for r in T.serial(size):
                        with T.sblock("largest"):
                            vr = T.axis.remap("R", [r])
                            with T.init():
                                largest[0] = T.min_value("int32")
                            one = T.meta_var(as_float(x[vi, T.min(first + vr, k - 1)]))
                            largest[0] = T.max(largest[0], size_bits(one))
                    with T.sblock("scale"):
                        scales[vi, vg] = scale_for(largest[0], spec.out_dtype)
                for c in T.serial(stored_k if spec.lifts else size // per_byte):
                    with T.sblock("codes"):
                        vc = T.axis.remap("S", [c])
                        at = T.meta_var(first // per_byte + vc)
                        if at < stored_k:
                            if spec.computes_scale:
                                own = T.meta_var(scale_for(largest[0], spec.out_dtype))
                            else:
                                own = T.meta_var(scale[T.min(vi, given - 1)])
                            codes[vi, at] = byte(x, vi, at * per_byte, own)

    return op.signed(main, workload)
