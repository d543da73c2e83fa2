"""The parameters of a traced function, and the function itself."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.operator import Operand, Operator
from tuner.ops.core.workload import Workload


def parameter(
    name: str,
    shape: Sequence[Any],
    dtype: str,
    strides: Any = None,
    align: int | None = None,
    typed: bool = False,
) -> tirx.Buffer:
    """Add a tensor to the parameters of the function that is being traced.

    fp8 is given as bytes, unless it is to be `typed`.
    """
    # TVM assumes 64-byte alignment unless told otherwise, and a sliced tensor then segfaults.
    kind, handle = DTYPES[dtype], T.arg(f"{name}_handle", T.handle())
    align, element = align or kind.itemsize, kind.kernel_name
    element = kind.long_name if typed and dtype == "fp8" else element
    buffer = T.match_buffer(handle, shape, element, strides=strides, align=align)
    return IRBuilder.name(name, buffer)


def size_vars(*names: str) -> tuple[tirx.Var, ...]:
    return tuple(tirx.Var(name, "int64") for name in names)


def scratch_parameter(align: int | None = None) -> tirx.Buffer:
    return parameter("scratch", size_vars("scratch_bytes"), "int8", align=align)


def operand_parameter(
    operand: Operand, align: int | None = None, typed: bool = False, is_strided: bool = False
) -> Any:
    """Declare an operand as a parameter. If it `is_strided`, its rows may lie apart."""
    if not operand.shape:
        return T.arg(operand.name, T.float32())
    strides: Any = size_vars(*(f"{operand.name}_stride{at}" for at in range(len(operand.shape))))
    if not operand.column_major:
        strides = (*strides[:-1], T.int64(1)) if is_strided else None
    return parameter(operand.name, operand.shape, operand.dtype, strides, align, typed)


def operand_parameters(
    op: Operator,
    workload: Workload,
    sizes: Sequence[Any],
    align: int | None = None,
    typed: bool = False,
) -> dict[str, Any]:
    """Declare a workload's operands as parameters, with run-time `sizes` in place of its own."""
    operands = op.operands(workload.resized(dict(zip(op.size_names, sizes, strict=True))))
    return {t.name: operand_parameter(t, align, typed, t.name in op.strided) for t in operands}


def prim_func(body: Callable[[], None]) -> tirx.PrimFunc:
    """Trace a Python function that declares its own parameters, none of which alias."""

    @T.prim_func(s_tir=True)
    def main() -> None:
        T.func_attr({"tirx.noalias": True})  # lets LLVM keep a tile of accumulators in registers
        body()

    return main
