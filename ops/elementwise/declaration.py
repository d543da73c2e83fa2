"""The elementwise operators in TensorIR."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Workload
from tuner.ops.elementwise.op import Elementwise
from tuner.ops.tir.blocks import grid_block
from tuner.ops.tir.expressions import activate, as_float
from tuner.ops.tir.parameters import parameter, prim_func, size_vars


def parameters(
    op: Operator, dtype: str, shape: tuple[tirx.Var, ...], align: int | None = None
) -> dict[str, Any]:
    """Declare the operator's arguments, and then `out`. The rows of an argument may lie apart."""

    def argument(name: str) -> Any:
        if name in op.scalars:
            return T.arg(name, T.float32())
        stride = tirx.Var(f"{name}_stride", shape[0].ty)
        strides = (stride, T.cast(1, stride.ty.dtype)) if len(shape) == 2 else None
        return parameter(name, shape, dtype, strides, align)

    given = {name: argument(name) for name in op.arguments}
    return given | {"out": parameter("out", shape, dtype, align=align)}


def declare(op: Elementwise, workload: Workload) -> tirx.PrimFunc:
    shape = size_vars(*op.size_names)

    @prim_func
    def main() -> None:
        given = parameters(op, workload.dtype, shape)
        with grid_block("map", *shape) as axes:
            at = tuple(axes) if len(shape) > 1 else (axes,)
            values = (given[n] if n in op.scalars else as_float(given[n][at]) for n in op.arguments)
            result = op.formula(workload, activate, *values)
            T.buffer_store(given["out"], T.cast(result, DTYPES[workload.dtype].long_name), at)

    return main
