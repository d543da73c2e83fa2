"""Operators that give another's result as `quantize_rows` would, without ever storing it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.arguments import check_float
from tuner.ops.core.dtypes import FLOATS
from tuner.ops.core.low_precision import LARGEST
from tuner.ops.core.operator import Call, Operand, Option, Tensors
from tuner.ops.core.parsing import choice_parser, dtype_parser
from tuner.ops.core.workload import Options, Workload
from tuner.ops.declared.base import BuiltIn
from tuner.ops.elementwise.op import Swiglu
from tuner.ops.norm.op import RmsNorm
from tuner.ops.quantize_rows.options import OPTIONS, QuantizeSpec, check_options
from tuner.ops.quantize_rows.reference import quantized_rows

if TYPE_CHECKING:
    from torch import Generator, Tensor

_OPTIONS = OPTIONS | {
    "out_dtype": Option("fp8", dtype_parser(("fp8", "int8")), "the type of the codes"),
    "scale": Option("computed", choice_parser(("computed", "tensor")), "or one is given"),
}


class FusedQuantize(BuiltIn):
    """It takes the arguments of the operator `before` it. The codes and scales replace a result."""

    before: ClassVar[BuiltIn]
    size_names, request_sizes, dtypes = ("m", "k"), ("m",), FLOATS
    has_codes = results_vary = True

    def __init__(self) -> None:
        for name in ("scalars", "strided", "defaults"):
            setattr(self, name, getattr(self.before, name))
        for name in ("arguments", "optional"):
            setattr(self, name, (*getattr(self.before, name), "scale"))

    def spec(self, workload: Workload) -> QuantizeSpec:
        own = tuple(pair for pair in workload.settings if pair[0] in OPTIONS)
        return QuantizeSpec.of(replace(workload, settings=own))

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        return check_options(given)

    def is_by_rows(self, workload: Workload) -> bool:
        return not (self.before.reductions and self.spec(workload).group_size)

    def rows(self, workload: Workload) -> tuple[int, int, int]:
        spec, (m, k) = self.spec(workload), workload.shape.values()
        m, k = spec.groups(m, k) if self.is_by_rows(workload) else (m, k)
        return m, k, self.before.reductions + spec.computes_scale

    def widest_pass(self, workload: Workload) -> int:
        return self.spec(workload).columns(self.rows(workload)[1])

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        scale = [Operand("scale", (1,), "fp32")] * (not self.spec(workload).computes_scale)
        return *self.before.inputs(workload), *scale

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        codes = self.spec(workload).outputs(*workload.shape.values())
        return *codes, *self.before.outputs(workload)[1:]

    def fill(self, workload: Workload, inputs: Tensors, generator: Generator) -> None:
        """Under a given scale, a few values saturate."""
        super().fill(workload, inputs, generator)
        if not (spec := self.spec(workload)).computes_scale:
            inputs[-1].fill_(2.5 / LARGEST[spec.out_dtype])

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        call, scale = self.before.describe(arguments[:-1], {}), arguments[-1]
        (shape, *_), plain = call.result_shapes, call.workload
        if not shape:
            raise ValueError(f"{self.arguments[0]} has shape (); it must be [..., K]")
        check_float("scale", scale)
        if scale is not None and scale.numel() != 1:
            raise ValueError(f"scale has shape {tuple(scale.shape)}; it must have one value")
        given = {**options, **plain.options, "scale": "computed" if scale is None else "tensor"}
        workload = self.checked(plain.shape, plain.dtype, given)
        return Call(workload, tuple((*shape[:-1], t.shape[1]) for t in self.outputs(workload)))


class SwigluQuantize(FusedQuantize):
    name, summary = "swiglu_quantize", "the codes and scales of silu(gate[m, k]) * up[m, k]"
    before, cost = Swiglu(), 24
    options: ClassVar = _OPTIONS

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        from torch.nn.functional import silu

        gate, up, scale = arguments
        return quantized_rows(silu(gate.float()) * up, self.spec(workload), scale)


class RmsNormQuantize(FusedQuantize):
    name, summary = "rms_norm_quantize", "the codes and scales of rms_norm(x[m, k])"
    before, cost = RmsNorm(), 16
    options: ClassVar = _OPTIONS | RmsNorm.options

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        x, weight, eps, residual, offset, scale = arguments
        total = x if residual is None else x + residual
        weight = weight if weight is None else weight.float()
        normed = RmsNorm().in_torch(total.float(), weight=weight, eps=eps, weight_offset=offset)
        return *quantized_rows(normed, self.spec(workload), scale), *[total] * (
            residual is not None
        )
