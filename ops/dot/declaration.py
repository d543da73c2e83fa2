"""The dot product in TensorIR."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.tir.blocks import reduce_block, write_block
from tuner.ops.tir.expressions import as_float, parameter


def declare(dtype: str) -> tirx.PrimFunc:
    n = tirx.Var("n", "int64")

    def one_row(x: Any, y: Any, out: Any) -> None:
        total = reduce_block(
            "reduce0",
            n,
            lambda j: as_float(x[j]) * as_float(y[j]),
            lambda a, b: a + b,
            T.float32(0),
        )
        write_block("round", T.int64(1), out, (), lambda _: T.cast(total, DTYPES[dtype].long_name))

    @T.prim_func(s_tir=True)
    def main() -> None:
        T.func_attr({"tirx.noalias": True})
        x = parameter("x", (n,), dtype)
        y = parameter("y", (n,), dtype)
        out = parameter("out", (1,), dtype)
        for i in T.serial(T.int64(1)):
            with T.sblock("row"):
                T.axis.remap("S", [i])
                one_row(x, y, out)

    return main
