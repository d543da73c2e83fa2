"""The dot product of two vectors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tuner.ops.core.arguments import check_alike
from tuner.ops.core.dtypes import DTYPES, FLOATS
from tuner.ops.core.operator import Call, Operand, Tolerance
from tuner.ops.core.workload import Workload
from tuner.ops.declared.base import BuiltIn
from tuner.ops.elementwise.op import Elementwise

if TYPE_CHECKING:
    from torch import Generator, Tensor


class Dot(BuiltIn):
    """It is summed in fp32, in an order that is the same at every call."""

    name, summary = "dot", "sum(x[n] * y[n])"
    size_names = request_sizes = ("n",)
    dtypes, reductions = FLOATS, 1
    defaults = Elementwise.defaults
    arguments = ("x", "y")

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        return tuple(Operand(name, (workload.shape["n"],), workload.dtype) for name in "xy")

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        return (Operand("out", (1,), workload.dtype),)

    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return ((inputs[0].double() @ inputs[1].double())[None],)

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        for tensor in inputs:  # a sum of unit variance, in which the ends count for much
            tensor.normal_(std=len(tensor) ** -0.25, generator=generator)
            tensor[0] = tensor[-1] = 0.5

    def tolerance(self, workload: Workload) -> Tolerance:
        acc_error = DTYPES["fp32"].epsilon * (16 + 2 * math.sqrt(workload.shape["n"]))
        return Tolerance(DTYPES[workload.dtype].epsilon, acc_error)

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        dtype, shape = check_alike(dict(zip(self.arguments, arguments, strict=True)))
        if len(shape) != 1:
            raise ValueError(f"x has shape {shape}; it must be [N]")
        return Call(self.checked({"n": shape[0]}, dtype, options), ((),))
