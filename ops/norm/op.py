"""Operators that reduce each row, and then rewrite it: the norms and softmax."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.arguments import check_alike, check_like
from tuner.ops.core.dtypes import DTYPES, FLOATS
from tuner.ops.core.operator import Call, Defaults, Operand, Option, Tolerance
from tuner.ops.core.parsing import parse_bool
from tuner.ops.core.workload import Workload
from tuner.ops.declared.base import BuiltIn

if TYPE_CHECKING:
    from torch import Generator, Tensor


class RowOperator(BuiltIn):
    """An argument's option says that it is given."""

    size_names, request_sizes = ("m", "k"), ("m",)
    dtypes, reductions = FLOATS, 2
    defaults = {
        "cuda": Defaults("bf16", [(m, 4096) for m in (1, 64, 512, 4096, 16384)]),
        "cpu": Defaults("fp32", [(4**power, 4096) for power in range(0, 7, 2)]),
    }

    @abstractmethod
    def in_torch(self, x: Tensor, **others: Any) -> Tensor:
        """The result for an x that has any residual added already."""

    def results(self, x: Tensor, residual: Tensor | None = None, **others: Any) -> list[Tensor]:
        if residual is None:
            return [self.in_torch(x, **others)]
        total = x + residual
        return [self.in_torch(total, **others), total]

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        (m, k), given = workload.shape.values(), self.all_options(workload)
        return tuple(
            Operand.scalar(name)
            if name in self.scalars
            else Operand(name, (k,) if name in ("weight", "bias") else (m, k), workload.dtype)
            for name in self.arguments
            if given.get(name, True)
        )

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        names = ("out", "total") if workload.options.get("residual") else ("out",)
        shape = tuple(workload.shape.values())
        return tuple(Operand(name, shape, workload.dtype) for name in names)

    def reference(self, workload: Workload, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        given = self.named(workload, inputs)
        x, residual = given.pop("x"), given.pop("residual", None)
        total = (x if residual is None else x + residual).double()  # the sum is rounded first
        wide = {name: t if isinstance(t, float) else t.double() for name, t in given.items()}
        return (self.in_torch(total, **wide), total)[: len(self.outputs(workload))]

    def fill(self, workload: Workload, inputs: Sequence[Any], generator: Generator) -> None:
        for tensor in inputs:
            if not isinstance(tensor, float):
                tensor.normal_(generator=generator)
        inputs[0][1::4] += 30  # a mean that a variance must not lose
        inputs[0][2::4] *= 8

    def tolerance(self, workload: Workload) -> Tolerance:
        acc_error = DTYPES["fp32"].epsilon * (16 + math.sqrt(workload.shape["k"]) / 2)
        return Tolerance(DTYPES[workload.dtype].epsilon + acc_error, 4 * acc_error)

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        named = dict(zip(self.arguments, arguments, strict=True))
        dtype, shape = check_alike({"x": named["x"]})
        if not shape:
            raise ValueError("x has shape (); it must be [..., K]")
        given = {name: named[name] is not None for name in self.options}
        for name in filter(given.get, given):
            wanted = shape if name == "residual" else shape[-1:]
            check_like(name, named[name], "x", named["x"], wanted)
        workload = self.checked({"m": math.prod(shape[:-1]), "k": shape[-1]}, dtype, given)
        return Call(workload, (shape,) * len(self.outputs(workload)))


_WEIGHT = Option(True, parse_bool, "multiply each row by a vector")


class RmsNorm(RowOperator):
    name, aliases = "rms_norm", ("rmsnorm",)
    summary = "x[m, k] / sqrt(mean(x^2) + eps) * (weight[k] + weight_offset)"
    arguments, cost = ("x", "weight", "eps", "residual", "weight_offset"), 8
    optional, results_vary, reductions = ("weight", "residual"), True, 1
    scalars = {"eps": 1e-6, "weight_offset": 0.0}
    options: ClassVar = {
        "weight": _WEIGHT,
        "residual": Option(False, parse_bool, "add a matrix to x first, and return that sum too"),
    }

    def in_torch(self, x: Tensor, **others: Any) -> Tensor:
        from torch.nn.functional import rms_norm

        weight, offset, eps = others.get("weight"), others["weight_offset"], others["eps"]
        if weight is None or not offset:
            return rms_norm(x, x.shape[-1:], weight, eps)
        wide = x if x.itemsize > 2 else x.float()  # in 16 bits, 1 + weight loses most of weight
        return rms_norm(wide, x.shape[-1:], weight.to(wide.dtype) + offset, eps).to(x.dtype)


class LayerNorm(RowOperator):
    name, aliases = "layer_norm", ("layernorm",)
    summary = "(x[m, k] - mean) / sqrt(variance + eps) * weight[k] + bias[k]"
    arguments, cost = ("x", "weight", "bias", "eps"), 12
    optional = ("weight", "bias")
    scalars = {"eps": 1e-5}
    options: ClassVar = {"weight": _WEIGHT, "bias": Option(True, parse_bool, "add a vector")}

    def in_torch(self, x: Tensor, **others: Any) -> Tensor:
        from torch.nn.functional import layer_norm

        return layer_norm(x, x.shape[-1:], **others)


class Softmax(RowOperator):
    name, summary = "softmax", "exp(x[m, k]) over its row's sum"
    arguments, cost = ("x",), 16

    def in_torch(self, x: Tensor, **others: Any) -> Tensor:
        return x.softmax(-1)

    def tolerance(self, workload: Workload) -> Tolerance:
        # Results are about 1 / K, so only a relative bound sees them; fp16 has gaps of 2^-24.
        relative = super().tolerance(workload).relative + 32 * DTYPES["fp32"].epsilon
        return Tolerance(relative, 2**-24 if workload.dtype == "fp16" else 2**-120)
