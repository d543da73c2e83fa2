"""The arguments of a Hopper kernel. Sizes and strides are run-time values."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import GemmSpec
from tuner.ops.weights.sparse.format import block_of
from tuner.schedules.cuda.layouts import TMA_ALIGNMENT
from tuner.schedules.cuda.sm90.gemm.base import pipeline_for


def size(name: str) -> tirx.Var:
    return tirx.Var(name, "int32")


def argument(
    name: str, handle: Any, shape: Any, dtype: str, strides: Any = None, align: int = TMA_ALIGNMENT
) -> Any:
    kind = DTYPES[dtype].kernel_name
    return IRBuilder.name(name, T.match_buffer(handle, shape, kind, strides=strides, align=align))


@dataclass(frozen=True)
class View:
    """A contiguous matrix in another argument's memory."""

    data: Any
    shape: tuple[Any, Any]
    dtype: Any
    strides = None


def strides_of(matrix: Any) -> Any:
    return matrix.strides or (matrix.shape[1], 1)


def address(matrix: Any, row: Any, column: Any) -> Any:
    """Of an element, which may lie beyond 2^31 others."""
    row_stride, column_stride = strides_of(matrix)
    offset = T.cast(row, "int64") * row_stride + T.cast(column, "int64") * column_stride
    start = T.reinterpret("int64", matrix.data)
    return T.reinterpret("handle", start + offset * (matrix.dtype.bits // 8))


def evict_first() -> Any:
    """An L2 policy for data that is read once."""
    policy = T.alloc_local((1,), "uint64")
    T.evaluate(T.ptx["createpolicy.fractional.L2::evict_first.b64"](policy[0]))
    return policy[0]


class Operands:
    """Every operand that a GEMM can have; `Operator.signed` drops those that a workload lacks."""

    def __init__(self, spec: GemmSpec) -> None:
        self.spec, self.pipeline = spec, pipeline_for(spec)
        self.m, self.n, self.stored_k = map(size, "mnk")  # K in torch's elements: pairs, for fp4
        self.stride = self.pipeline.loaded_bytes // DTYPES[spec.x_dtype].itemsize  # of a step of x
        self.steps = T.truncdiv(self.stored_k + self.stride - 1, self.stride)
        self.extras: tuple[str, ...] = ()  # the kernel's parameters beyond the operator's
        if spec.sparse:
            self.steps, self.extras = size("steps"), ("scratch", "windows")

    def match(
        self, x: Any, w: Any, bias: Any, x_scale: Any, w_scale: Any, y: Any, scratch: Any = None
    ) -> None:
        """Bind the kernel's handles."""
        spec, m, n, k = self.spec, self.m, self.n, self.stored_k
        self.x = argument("x", x, (m, k), spec.x_dtype, (size("x_stride"), 1))
        if spec.sparse:
            shape = (size("blocks"), self.steps, block_of(spec.x_dtype).nbytes)
            self.w = argument("w", w, shape, "int8")
            whole = argument("scratch", scratch, (tirx.Var("scratch_bytes", "int64"),), "int8")
            self.lifted = View(whole.data, (m, self.steps * self.stride), self.x.dtype)
        else:
            self.w = argument("w", w, (n, k), spec.x_dtype, (size("w_stride"), 1))
        self.bias = argument("bias", bias, (n,), spec.bias_dtype)
        self.x_scale = self._scales("x_scale", x_scale)
        self.w_scale = self._scales("w_scale", w_scale)
        self.y = argument("y", y, (m, n), spec.out_dtype)

    def _scales(self, name: str, handle: Any) -> Any:
        blocked = self.spec.blocked
        shape = [size(f"{name}_size{axis}") for axis in range(1 + blocked)]
        strides = [size(f"{name}_stride{axis}") for axis in range(2)] if blocked else None
        return argument(name, handle, shape, "fp32", strides, align=4)
