"""Rows of floats to fp8, int8 or fp4 codes, with a scale for each row or each group of columns."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tuner.ops.core import low_precision
from tuner.ops.core.arguments import check_alike, check_float, is_per_row
from tuner.ops.core.dtypes import DTYPES, FLOATS
from tuner.ops.core.operator import Call, Defaults, Operand, Tolerance
from tuner.ops.core.workload import Options, Workload
from tuner.ops.declared.base import BuiltIn
from tuner.ops.quantize_rows.options import OPTIONS, QuantizeSpec, check_options
from tuner.ops.quantize_rows.reference import quantized

if TYPE_CHECKING:
    from torch import Generator, Tensor


class QuantizeRows(BuiltIn):
    """A scale is its values' largest magnitude over the type's; codes are x / scale, rounded."""

    name, aliases = "quantize_rows", ("quantise_rows",)
    summary = "codes[m, k] = round(x[m, k] / scale[m, k // group_size])"
    size_names, request_sizes = ("m", "k"), ("m",)
    dtypes = FLOATS
    options, has_codes = OPTIONS, True
    defaults = {
        "cuda": Defaults("bf16", [(m, k) for m in (64, 512, 4096) for k in (3584, 18944)]),
        "cpu": Defaults("fp32", ((64, 2048), (512, 4096))),
    }
    arguments, optional, results_vary = ("x", "scale"), ("scale",), True

    def spec(self, workload: Workload) -> QuantizeSpec:
        return QuantizeSpec.of(workload)

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        return check_options(given)

    def flaw(self, workload: Workload) -> str | None:
        k = workload.shape["k"]
        if k % DTYPES[QuantizeSpec.of(workload).out_dtype].per_element:
            return f"fp4 packs two values in a byte, so K must be even, not {k}"
        return None

    def rows(self, workload: Workload) -> tuple[int, int, int]:
        spec = QuantizeSpec.of(workload)
        return *spec.groups(*workload.shape.values()), spec.computes_scale

    def widest_pass(self, workload: Workload) -> int:
        return QuantizeSpec.of(workload).columns(self.rows(workload)[1])

    def compatible_workloads(self, workload: Workload) -> list[Workload]:
        other = {"tensor": "row", "row": "tensor"}.get(QuantizeSpec.of(workload).scale)
        return [self.with_options(workload, {"scale": other})] if other else []

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        spec, (m, k) = QuantizeSpec.of(workload), workload.shape.values()
        x = Operand("x", (m, k), spec.dtype)
        scale = Operand("scale", (m if spec.scale == "row" else 1,), "fp32")
        return (x,) if spec.computes_scale else (x, scale)

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        return QuantizeSpec.of(workload).outputs(*workload.shape.values())

    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        import torch

        spec, given = QuantizeSpec.of(workload), self.named(workload, inputs)
        codes, scales = quantized(given["x"].double(), spec, given.get("scale"))
        values = low_precision.decode(codes, torch.float64)
        return (values, scales.double()) if spec.computes_scale else (values,)

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        x, *scale = inputs
        x.normal_(generator=generator)
        x[1::16] = 0
        x[2::16] *= 2.0**-16 if workload.dtype == "fp16" else 2.0**-124
        for given in scale:  # small enough that some values saturate
            largest = low_precision.LARGEST[QuantizeSpec.of(workload).out_dtype]
            given.uniform_(2 / largest, 3 / largest, generator=generator)

    def tolerance(self, workload: Workload) -> Tolerance:
        return Tolerance(0, 0)

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        x, scale = arguments
        dtype, _ = check_alike({"x": x})
        check_float("scale", scale)
        if x.dim() == 0:
            raise ValueError("x has shape (); it must be [..., K]")
        *rows, k = x.shape
        layout = "computed" if scale is None else "tensor" if scale.numel() == 1 else "row"
        if scale is not None and layout == "row" and not is_per_row(scale, rows):
            raise ValueError(
                f"scale has shape {tuple(scale.shape)}; it must be [1] or {[*rows, 1]}"
            )
        sizes = {"m": math.prod(rows), "k": k}
        workload = self.checked(sizes, dtype, {**options, "scale": layout})
        return Call(workload, tuple((*rows, t.shape[1]) for t in self.outputs(workload)))
