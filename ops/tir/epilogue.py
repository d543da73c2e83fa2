"""An epilogue in TensorIR: the store of each result."""

from collections.abc import Callable, Mapping

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.epilogue import Epilogue, Per, Step
from tuner.ops.tir.expressions import activate, as_float


def store_results(
    epilogue: Epilogue, given: Mapping[str, Buffer], i: Expr, j: Expr, acc: Callable[[int], Expr]
) -> None:
    """Write to y the results of row i's j-th span of accumulators, each of which `acc` reads."""
    y, span = given["y"], epilogue.span
    if epilogue.out_dtype == "int32":
        T.buffer_store(y, acc(0), [i, j])
        return

    def read(step: Step, at: int) -> Expr:
        operand, column = given[step.name], j * epilogue.narrowed(span, step) + at
        place = [i] if step.per == Per.ROW else [i, column] if step.per == Per.ELEMENT else [column]
        last = operand.shape[0] - 1
        return as_float(operand[T.min(*place, last) if step.may_be_scalar else tuple(place)])

    results = epilogue.apply([as_float(acc(at)) for at in range(span)], read, activate)
    for at, value in enumerate(results):
        rounded = T.cast(value, DTYPES[epilogue.out_dtype].long_name)
        T.buffer_store(y, rounded, [i, j * len(results) + at])
