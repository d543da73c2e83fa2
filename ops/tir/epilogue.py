"""An epilogue in TensorIR: the store of each result."""

from collections.abc import Callable, Mapping

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.epilogue import Epilogue, Per, Step
from tuner.ops.tir.expressions import activate, as_float


def store_result(
    epilogue: Epilogue, given: Mapping[str, Buffer], i: Expr, j: Expr, acc: Callable[[Expr], Expr]
) -> None:
    """Write to y what row i's accumulator j gives, if anything. `acc` reads one of that row."""
    y, span = given["y"], epilogue.span
    if epilogue.out_dtype == "int32":
        T.buffer_store(y, acc(j), [i, j])
        return
    first = j // span * span

    def read(step: Step, at: int) -> Expr:
        operand, column = given[step.name], epilogue.narrowed(first, step) + at
        place = [i] if step.per == Per.ROW else [i, column] if step.per == Per.ELEMENT else [column]
        last = operand.shape[0] - 1
        return as_float(operand[T.min(*place, last) if step.may_be_scalar else tuple(place)])

    results = epilogue.apply([as_float(acc(first + at)) for at in range(span)], read, activate)
    value = T.Select(j == first, *results) if len(results) > 1 else results[0]
    rounded = T.cast(value, DTYPES[epilogue.out_dtype].long_name)
    if len(results) == span:
        T.buffer_store(y, rounded, [i, j])
    else:
        with T.If(j == first), T.Then():
            T.buffer_store(y, rounded, [i, j // span])
