"""The dot product in TensorIR."""

import operator

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Workload
from tuner.ops.tir.blocks import grid_block, reduce_block, write_block
from tuner.ops.tir.expressions import as_float
from tuner.ops.tir.parameters import operand_parameters, prim_func, size_vars


def declare(op: Operator, workload: Workload) -> tirx.PrimFunc:
    (n,), kind = size_vars("n"), DTYPES[workload.dtype].long_name

    @prim_func
    def main() -> None:
        x, y, out = operand_parameters(op, workload, [n]).values()
        with grid_block("row", 1):
            total = reduce_block(
                "reduce0", n, lambda j: as_float(x[j]) * as_float(y[j]), operator.add, T.float32(0)
            )
            write_block("round", T.int64(1), out, (), lambda _: T.cast(total, kind))

    return main
