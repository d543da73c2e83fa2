"""The elementwise operators in TensorIR."""

from typing import Any

from tvm import tirx

from tuner.ops.core.workload import Workload
from tuner.ops.elementwise.op import Elementwise
from tuner.ops.tir.blocks import compute
from tuner.ops.tir.expressions import activate, as_float
from tuner.ops.tir.parameters import operand_parameters, prim_func, size_vars


def declare(op: Elementwise, workload: Workload) -> tirx.PrimFunc:
    shape = size_vars(*op.size_names)

    @prim_func
    def main() -> None:
        given = operand_parameters(op, workload, shape)

        def element(*at: Any) -> Any:
            values = (given[n] if n in op.scalars else as_float(given[n][at]) for n in op.arguments)
            return op.formula(workload, activate, *values)

        compute("map", shape, element, given["out"])

    return main
