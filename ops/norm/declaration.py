"""The row operators in TensorIR."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Workload
from tuner.ops.norm.online import find_numbers
from tuner.ops.norm.recipes import RECIPES, Row, combine, finished, identity
from tuner.ops.tir.blocks import reduce_block, single_block, write_block
from tuner.ops.tir.expressions import as_float, parameter


def declare(
    op: Operator, workload: Workload, online_lanes: int = 0, skips: bool = True
) -> tirx.PrimFunc:
    """A row has the reductions `reduce0`, `reduce1`, … and the maps `add`, `keep` and `result`.
    Each pass ends in a block for its number. With `online_lanes`, two passes share one read.
    With `skips`, a total that will be ignored is taken over no values.
    """
    m, k = (tirx.Var(name, "int64") for name in "mk")
    dtype, kind = workload.dtype, DTYPES[workload.dtype].long_name
    given = {operand.name for operand in op.inputs(workload)}

    def passes(row: Row, value: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """The last updated value, by column."""
        count = 0
        for step in RECIPES[workload.op]:
            value = partial(_then, value, partial(step.update, row))
            if step.keeps:
                kept = T.sblock_alloc_buffer((k,), "float32")
                write_block("keep", k, kept, (), value)
                value = kept.__getitem__
            totals: list[Any] = []
            for term in step.terms:
                reducer = partial(combine, step.reducer), identity(step.reducer)
                extent = k
                if skips and totals and step.suffices:
                    extent = T.Select(step.suffices(totals[0]), T.int64(0), k)
                totals.append(
                    reduce_block(f"reduce{count}", extent, partial(_then, value, term), *reducer)
                )
                count += 1
            number = step.number(row, *totals)
            row.numbers.append(single_block(f"number{len(row.numbers)}", number))
        return value

    def online(row: Row, value: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """As `passes`, in one read."""
        find_numbers(RECIPES[workload.op], row, value, k, online_lanes)
        for step in RECIPES[workload.op]:
            value = partial(_then, value, partial(step.update, row))
        return value

    def one_row(i: Any, x: Any, residual: Any, out: Any, total: Any, eps: Any, **last: Any) -> None:
        def source(j: Any) -> Any:
            return as_float((total if "residual" in given else x)[i, j])

        def result(j: Any) -> Any:
            weight, bias = (
                as_float(last[n][j]) if n in given else None for n in ("weight", "bias")
            )
            offset = last["offset"] if "weight_offset" in given else None
            return T.cast(finished(row, value(j), weight, offset, bias), kind)

        if "residual" in given:
            write_block(
                "add",
                k,
                total,
                (i,),
                lambda j: T.cast(as_float(x[i, j]) + as_float(residual[i, j]), kind),
            )
        row = Row(as_float(k), source(0), eps, T.exp)
        value = (online if online_lanes else passes)(row, source)
        write_block("result", k, out, (i,), result)

    @T.prim_func(s_tir=True)
    def main(eps: T.float32, weight_offset: T.float32) -> None:
        T.func_attr({"tirx.noalias": True})
        x = parameter("x", (m, k), dtype)
        weight = parameter("weight", (k,), dtype)
        bias = parameter("bias", (k,), dtype)
        residual = parameter("residual", (m, k), dtype)
        out = parameter("out", (m, k), dtype)
        total = parameter("total", (m, k), dtype)
        for i in T.serial(m):
            with T.sblock("row"):
                vi = T.axis.remap("S", [i])
                T.reads(x[vi, 0:k])  # naming `total`, which it also writes, would stop the threads
                one_row(
                    vi, x, residual, out, total, eps, weight=weight, bias=bias, offset=weight_offset
                )

    return op.signed(main, workload)


def _then(first: Callable[[Any], Any], second: Callable[[Any], Any], column: Any) -> Any:
    return second(first(column))
