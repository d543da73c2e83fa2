"""Products of fp8 or int8 codes, whose sums are multiplied by a scale of x and a scale of w."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tuner.ops.core.dtypes import FLOATS
from tuner.ops.core.epilogue import Per
from tuner.ops.core.operator import Option, Tensors
from tuner.ops.core.parsing import choice_parser, dtype_parser
from tuner.ops.core.workload import Workload
from tuner.ops.declared.graph import Parameter
from tuner.ops.declared.nodes import ONE, ZERO, Node, call
from tuner.ops.formulas.base import load, size
from tuner.ops.formulas.packed import PackedProducts
from tuner.ops.gemm.options import MOST_INT8_K

if TYPE_CHECKING:
    from torch import Generator, Tensor

CODES = ("fp8", "int8")
OPTIONS = {
    "out_dtype": Option("bf16", dtype_parser(FLOATS), "the type of the result, if x is codes"),
    "per_tensor": Option(
        "none", choice_parser(("none", "x", "w", "xw")), "which has one scale for all its rows"
    ),
}
Reads = dict[Node, tuple[Parameter, Per]]  # an epilogue's operands, by their loads


def scaled(
    sums: Node, scales: Mapping[str, Parameter], weight: str, row: Node, column: Node
) -> tuple[Node, Reads]:
    """An element of one weight's product times any scales, and the loads of those."""
    reads: Reads = {}
    for name, index, per in (("x", row, Per.ROW), (weight, column, Per.COLUMN)):
        if own := scales.get(name):
            factor = load(own.name, ZERO if own.shape == (ONE,) else index)
            sums, reads[factor] = call("mul", sums, factor), (own, per)
    return sums, reads


class ScaledProducts(PackedProducts):
    """If x is codes, so are the weights. Each of them, NAME, then comes with a NAME_scale."""

    dtypes, sparse_dtypes = (*FLOATS, *CODES), CODES

    def float_type(self, workload: Workload) -> str:
        is_codes = workload.dtype in CODES
        return str(self.all_options(workload)["out_dtype"]) if is_codes else workload.dtype

    def flaw(self, workload: Workload) -> str | None:
        if workload.dtype not in CODES:
            if given := sorted(OPTIONS.keys() & workload.options.keys()):
                return f"{self.name}: {given[0]} is for {', '.join(CODES)}, not {workload.dtype}"
        elif "gain" in workload.options:
            return f"{self.name}: no kernel applies a norm to codes"
        elif workload.dtype == "int8" and workload.shape["k"] > MOST_INT8_K:
            return f"{self.name}: int8 is summed in int32, so K must be at most {MOST_INT8_K}"
        return super().flaw(workload)

    def scales(self, workload: Workload, widths: Mapping[str, Node]) -> dict[str, Parameter]:
        """The scale of x and of each weight with so many rows, by its name. Floats have none."""
        if workload.dtype not in CODES:
            return {}
        whole = str(workload.options.get("per_tensor", ""))
        return {
            name: Parameter(f"{name}_scale", "fp32", (ONE if name[0] in whole else rows,))
            for name, rows in {"x": size("m"), **widths}.items()
        }

    def fill(self, workload: Workload, inputs: Tensors, generator: Generator) -> None:
        """The scales bring the sums to unit variance."""
        super().fill(workload, inputs, generator)
        given = self.named(workload, inputs)
        for name in (name for name in given if f"{name}_scale" in given):
            codes = self.decoded(workload, {name: given[name]})[name][:64].float()
            terms = 1 if name == "x" else workload.shape["k"]
            mean = (terms * float(codes.square().mean()) or 1) ** -0.5
            given[f"{name}_scale"].uniform_(0.75 * mean, 1.25 * mean, generator=generator)

    def product_in_torch(
        self, x: Tensor, given: Mapping[str, Any], weight: str, bias: Tensor | None = None
    ) -> Tensor:
        """x times one of the decoded weights. That of codes is in fp32."""
        import torch

        w, scale = given[weight], given[f"{weight}_scale"]
        if scale is None:
            return torch.nn.functional.linear(x, w, bias)
        if x.is_cuda:  # fp16 holds every code, and tensor cores take it
            sums = torch.mm(x.half(), w.half().T, out_dtype=torch.float32)
        else:
            sums = x.float() @ w.float().T
        scaled: Tensor = sums * given["x_scale"][:, None] * scale
        return scaled if bias is None else scaled + bias
