"""SwiGLU and the RMS norm with quantised results, in TensorIR."""

from collections.abc import Mapping
from typing import Any

from tvm import tirx

from tuner.ops.core.workload import Workload
from tuner.ops.fused_quantize.op import FusedQuantize
from tuner.ops.norm.declaration import rms_norm
from tuner.ops.quantize_rows.declaration import quantize
from tuner.ops.tir.blocks import Element
from tuner.ops.tir.expressions import activate, as_float
from tuner.ops.tir.parameters import operand_parameters, prim_func, size_vars


def _swiglu(given: Mapping[str, Any]) -> Element:
    gate, up = given["gate"], given["up"]
    return lambda i, j: activate(as_float(gate[i, j]), "silu") * as_float(up[i, j])


def declare(op: FusedQuantize, workload: Workload, typed: bool = False) -> tirx.PrimFunc:
    element, sizes = {"swiglu": _swiglu, "rms_norm": rms_norm}[op.before.name], size_vars("m", "k")

    @prim_func
    def main() -> None:
        given = operand_parameters(op, workload, sizes, typed=typed)
        quantize(element(given), sizes[1], op.spec(workload), given, typed)

    return main
