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
from tuner.ops.tir.blocks import grid_block, reduce_block, single_block, write_block
from tuner.ops.tir.expressions import as_float
from tuner.ops.tir.parameters import operand_parameters, prim_func, size_vars


def declare(
    op: Operator, workload: Workload, online_lanes: int = 0, skips: bool = True
) -> tirx.PrimFunc:
    """A row has the reductions `reduce0`, `reduce1`, … and the maps `add`, `keep` and `result`.
    Each pass ends in a block for its number. With `online_lanes`, two passes share one read.
    With `skips`, a total that will be ignored is taken over no values.
    """
    (m, k), kind = size_vars("m", "k"), DTYPES[workload.dtype].long_name

    def passes(row: Row, value: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Emit the recipe's passes. Return the last updated value, as a function of the column."""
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
                terms = partial(_then, value, term)
                totals.append(reduce_block(f"reduce{count}", extent, terms, *reducer))
                count += 1
            number = step.number(row, *totals)
            row.numbers.append(single_block(f"number{len(row.numbers)}", number))
        return value

    def online(row: Row, value: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Do what `passes` does, in one read of the row."""
        find_numbers(RECIPES[workload.op], row, value, k, online_lanes)
        for step in RECIPES[workload.op]:
            value = partial(_then, value, partial(step.update, row))
        return value

    def one_row(i: Any, given: dict[str, Any]) -> None:
        def added(j: Any) -> Any:
            return T.cast(as_float(given["x"][i, j]) + as_float(given["residual"][i, j]), kind)

        def source(j: Any) -> Any:
            return as_float(given["total" if "residual" in given else "x"][i, j])

        def result(j: Any) -> Any:
            vectors = (as_float(given[n][j]) if n in given else None for n in ("weight", "bias"))
            weight, bias = vectors
            return T.cast(finished(row, value(j), weight, given.get("weight_offset"), bias), kind)

        if "residual" in given:
            write_block("add", k, given["total"], (i,), added)
        row = Row(as_float(k), source(0), given.get("eps"), T.exp)
        value = (online if online_lanes else passes)(row, source)
        write_block("result", k, given["out"], (i,), result)

    @prim_func
    def main() -> None:
        given = operand_parameters(op, workload, (m, k))
        with grid_block("row", m) as i:
            T.reads(given["x"][i, 0:k])  # naming `total`, which it also writes, would bar threading
            one_row(i, given)

    return main


def _then(first: Callable[[Any], Any], second: Callable[[Any], Any], column: Any) -> Any:
    return second(first(column))
