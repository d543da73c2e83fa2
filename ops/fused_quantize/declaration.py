"""SwiGLU and the RMS norm with quantised results, in TensorIR."""

from collections.abc import Mapping
from typing import Any

from tvm import tirx

from tuner.ops.core.workload import Workload
from tuner.ops.fused_quantize.op import FusedQuantize
from tuner.ops.norm.declaration import rms_norm
from tuner.ops.quantize_rows.declaration import operands_of, quantize
from tuner.ops.tir.blocks import Element, compute
from tuner.ops.tir.expressions import activate, as_float
from tuner.ops.tir.parameters import operand_parameter, prim_func, size_vars


def _swiglu(given: Mapping[str, Any]) -> Element:
    gate, up = given["gate"], given["up"]
    return lambda i, j: activate(as_float(gate[i, j]), "silu") * as_float(up[i, j])


_ELEMENTS = {"swiglu": _swiglu, "rms_norm": rms_norm}


def declare(
    op: FusedQuantize, workload: Workload, typed: bool = False, coded: bool = True
) -> tirx.PrimFunc:
    """Unless they are `coded`, the codes are fp32: ratios, or values if a row's groups differ."""
    spec, (m, k) = op.spec(workload), size_vars("m", "k")
    is_plain = not (coded or op.is_by_rows(workload))
    operands = [
        t for t in operands_of(op, workload, m, k, coded) if not is_plain or t.name != "scales"
    ]

    @prim_func
    def main() -> None:
        given = {t.name: operand_parameter(t, None, typed, t.name in op.strided) for t in operands}
        value = _ELEMENTS[op.before.name](given)
        if is_plain:
            compute("codes", (m, k), value, given["codes"])
        else:
            quantize(value, k, spec, given, typed, coded)

    return main
