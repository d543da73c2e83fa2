"""The gated product in TensorIR."""

from typing import Any

from tvm import tirx

from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Workload
from tuner.ops.tir.blocks import compute, reduce
from tuner.ops.tir.expressions import activate, as_float
from tuner.ops.tir.parameters import operand_parameters, prim_func, size_vars


def declare(op: Operator, workload: Workload) -> tirx.PrimFunc:
    sizes, name = size_vars("m", "n", "k"), str(op.all_options(workload)["activation"])

    def linear(x: Any, w: Any) -> Any:
        return reduce(f"by_{w.name}", sizes, lambda i, j, r: as_float(x[i, r]) * as_float(w[j, r]))

    @prim_func
    def main() -> None:
        x, *weights, out = operand_parameters(op, workload, sizes).values()
        gate, up = (linear(x, w) for w in weights)
        compute("out", out.shape, lambda i, j: activate(gate[i, j], name) * up[i, j], out)

    return main
