"""The elementwise operators in TensorIR."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.workload import Workload
from tuner.ops.elementwise.op import Elementwise
from tuner.ops.tir.expressions import activate, as_float, matrix


def formula(workload: Workload, first: Any, second: Any, a: Any, sigmoid: Any = None) -> Any:
    """One result, from fp32 values of the operator's tensors and of its number."""
    if workload.op in ("add", "axpy"):
        return (first if workload.op == "add" else a * first) + second
    if workload.op == "gelu":
        return activate(first, "gelu_tanh" if workload.options else "gelu", sigmoid)
    silu = activate(first, "silu", sigmoid)
    return silu * second if workload.op == "swiglu" else silu


def signed(op: Elementwise, main: tirx.PrimFunc) -> tirx.PrimFunc:
    """A function of (a, first, second, out), with only the parameters that the operator has."""
    a, first, second, out = main.params
    used = [*[a] * len(op.scalars), *[first, second][: len(op.tensors)], out]
    return tirx.PrimFunc(used, main.body, main.ret_type, main.attrs)


def declare(op: Elementwise, workload: Workload) -> tirx.PrimFunc:
    """The rows of a matrix that is read may lie apart."""
    shape = tuple(tirx.Var(name, "int64") for name in op.size_names)
    dtype = workload.dtype

    def operand(handle: Any, name: str) -> Any:
        strides = (tirx.Var(f"{name}_stride", "int64"), T.int64(1)) if len(shape) == 2 else None
        return matrix(handle, shape, dtype, strides)

    def result(first: Any, second: Any, a: Any) -> Any:
        value = formula(workload, as_float(first), as_float(second), a)
        return T.cast(value, DTYPES[dtype].long_name)

    @T.prim_func(s_tir=True)
    def main(a: T.float32, first_: T.handle, second_: T.handle, out_: T.handle) -> None:
        T.func_attr({"tirx.noalias": True})
        first = operand(first_, "first")
        second = operand(second_, "second")
        out = matrix(out_, shape, dtype)
        if len(shape) == 1:
            for i in T.serial(shape[0]):
                with T.sblock("map"):
                    vi = T.axis.remap("S", [i])
                    out[vi] = result(first[vi], second[vi], a)
        else:
            for i, j in T.grid(*shape):
                with T.sblock("map"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    out[vi, vj] = result(first[vi, vj], second[vi, vj], a)

    return signed(op, main)
