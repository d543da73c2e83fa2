"""Row quantisation in TensorIR, of a matrix or of any other values."""

from collections.abc import Mapping
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.core.low_precision import LARGEST
from tuner.ops.core.operator import Operand, Operator
from tuner.ops.core.workload import Workload
from tuner.ops.quantize_rows.options import SMALLEST_SCALE, QuantizeSpec
from tuner.ops.tir.blocks import Element, compute, reduce
from tuner.ops.tir.expressions import as_float, nearest_code
from tuner.ops.tir.parameters import operand_parameter, prim_func, size_vars
from tuner.ops.weights.sparse.patterns import PATTERNS


def _scale(value: Element, k: Any, spec: QuantizeSpec, given: Mapping[str, Any]) -> Element:
    """The scale of each row and group. A given scale of one element serves every row."""
    if not spec.computes_scale:
        return lambda i, j: given["scale"][T.min(i, given["scale"].shape[0] - 1)]
    scales, size = given["scales"], spec.group_size

    def magnitude(i: Any, group: Any, j: Any) -> Any:
        at = group * size + j
        return T.abs(T.if_then_else(at < k, value(i, at), T.float32(0)) if size else value(i, j))

    def scale(i: Any, group: Any) -> Any:
        own = largest[i, group] / T.float32(LARGEST[spec.out_dtype])
        return T.Select(own < T.float32(SMALLEST_SCALE), T.float32(SMALLEST_SCALE), own)

    largest = reduce("largest", (*scales.shape, size or k), magnitude, is_max=True)
    compute("scales", scales.shape, scale, scales)
    return lambda i, group: scales[i, group]


def _fp4_code(ratio: Any) -> Any:
    """As a float. The codes are 0.5 apart up to 2, then 1 apart up to 4, then 2."""
    size = T.Select(T.abs(ratio) < LARGEST["fp4"], T.abs(ratio), LARGEST["fp4"])
    steps = T.Select(size < 2, size * 2, T.Select(size < 4, size, size * 0.5))
    code = T.nearbyint(steps) + T.Select(size < 2, 0.0, T.Select(size < 4, 2.0, 4.0))
    return T.Select(ratio < 0, code + 8, T.Select(ratio >= 0, code, 0.0))  # NaN is neither


def quantize(
    value: Element, k: Any, spec: QuantizeSpec, given: Mapping[str, Any], typed: bool, coded: bool
) -> None:
    """Write the codes of fp32 values, and any scales.

    If `typed`, a cast makes the code, which the front end lowers with saturation. TVM's own casts
    do not saturate, so without it the code is worked out from the bits.

    Unless they are `coded`, the codes are fp32 ratios, for a kernel to round, pack and lift.
    """
    scale, codes, size = _scale(value, k, spec, given), given["codes"], spec.group_size
    if not coded:
        compute(
            "codes", codes.shape, lambda i, j: value(i, j) / scale(i, size and j // size), codes
        )
        return
    per_byte = 2 if spec.out_dtype == "fp4" else 1

    def ratio(i: Any, column: Any, byte: Any) -> Any:
        group = byte // (size // per_byte) if size else 0
        if not spec.lifts:
            return value(i, column) / scale(i, group)
        source = PATTERNS[spec.lift].source(column)
        return T.if_then_else(source < k, value(i, source) / scale(i, group), T.float32(0))

    def code(i: Any, j: Any) -> Any:
        if per_byte == 2:
            return _fp4_code(ratio(i, 2 * j, j)) + 16 * _fp4_code(ratio(i, 2 * j + 1, j))
        if not typed:
            return nearest_code(ratio(i, j, j), spec.out_dtype)
        return ratio(i, j, j) if spec.out_dtype == "fp8" else T.nearbyint(ratio(i, j, j))

    compute("codes", codes.shape, code, codes)


def operands_of(op: Operator, workload: Workload, m: Any, k: Any, coded: bool) -> list[Operand]:
    """Those of an operator that ends in `quantize`."""
    operands = op.operands(workload.resized({"m": m, "k": k}))
    return [t if coded or t.name != "codes" else Operand("codes", (m, k), "fp32") for t in operands]


def declare(
    op: Operator, workload: Workload, typed: bool = False, coded: bool = True
) -> tirx.PrimFunc:
    spec, (m, k) = QuantizeSpec.of(workload), size_vars("m", "k")
    any_scale = Operand("scale", size_vars("count"), "fp32")
    operands = [
        any_scale if t.name == "scale" else t for t in operands_of(op, workload, m, k, coded)
    ]

    @prim_func
    def main() -> None:
        given = {own.name: operand_parameter(own, typed=typed) for own in operands}
        quantize(lambda i, j: as_float(given["x"][i, j]), k, spec, given, typed, coded)

    return main
