"""Operators that give another's result as `quantize_rows` would, without ever storing it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.dtypes import FLOATS
from tuner.ops.core.operator import Call, Operand, Option
from tuner.ops.core.parsing import dtype_parser
from tuner.ops.core.workload import Workload
from tuner.ops.declared.base import BuiltIn
from tuner.ops.elementwise.op import Swiglu
from tuner.ops.norm.op import RmsNorm
from tuner.ops.quantize_rows.options import OPTIONS, QuantizeSpec
from tuner.ops.quantize_rows.reference import quantized_rows

if TYPE_CHECKING:
    from torch import Tensor

_OUT_DTYPE = Option("fp8", dtype_parser(("fp8", "int8")), "the type of the codes")


class FusedQuantize(BuiltIn):
    """It takes the arguments of the operator `before` it. The codes and scales replace a result."""

    before: ClassVar[BuiltIn]
    size_names, request_sizes, dtypes, has_codes = ("m", "k"), ("m",), FLOATS, True

    def __init__(self) -> None:
        for name in ("arguments", "scalars", "optional", "strided", "results_vary", "defaults"):
            setattr(self, name, getattr(self.before, name))

    def spec(self, workload: Workload) -> QuantizeSpec:
        own = tuple(pair for pair in workload.settings if pair[0] in OPTIONS)
        return QuantizeSpec.of(replace(workload, settings=own))

    def rows(self, workload: Workload) -> tuple[int, int, int]:
        return *self.spec(workload).groups(*workload.shape.values()), self.before.reductions + 1

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        return self.before.inputs(workload)

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        codes = self.spec(workload).outputs(*workload.shape.values())
        return *codes, *self.before.outputs(workload)[1:]

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        call = self.before.describe(arguments, {})
        (shape, *_), plain = call.result_shapes, call.workload
        if not shape:
            raise ValueError(f"{self.arguments[0]} has shape (); it must be [..., K]")
        workload = self.checked(plain.shape, plain.dtype, {**options, **plain.options})
        return Call(workload, tuple((*shape[:-1], t.shape[1]) for t in self.outputs(workload)))


class SwigluQuantize(FusedQuantize):
    name, summary = "swiglu_quantize", "the codes and scales of silu(gate[m, k]) * up[m, k]"
    before, cost = Swiglu(), 24
    options: ClassVar = {"out_dtype": _OUT_DTYPE, "group_size": OPTIONS["group_size"]}

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        from torch.nn.functional import silu

        gate, up = arguments
        return quantized_rows(silu(gate.float()) * up, self.spec(workload), None)


class RmsNormQuantize(FusedQuantize):
    name, summary = "rms_norm_quantize", "the codes and scales of rms_norm(x[m, k])"
    before, cost = RmsNorm(), 16
    options: ClassVar = {"out_dtype": _OUT_DTYPE, **RmsNorm.options}

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        x, weight, eps, residual, offset = arguments
        total = x if residual is None else x + residual
        weight = weight if weight is None else weight.float()
        normed = RmsNorm().in_torch(total.float(), weight=weight, eps=eps, weight_offset=offset)
        return *quantized_rows(normed, self.spec(workload), None), *[total] * (residual is not None)
