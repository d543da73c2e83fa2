"""A formula over the rows of a matrix: a norm, a softmax, or a map."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.operator import Defaults
from tuner.ops.core.workload import Workload
from tuner.ops.declared.graph import Graph
from tuner.ops.declared.nodes import Node, axes_of
from tuner.ops.formulas.base import FormulaOperator, formula_options, load, numbered, size
from tuner.ops.formulas.stages import COLUMN, Rows

if TYPE_CHECKING:
    from torch import Tensor

MOST_RESULTS = 3


def matrix_operand(name: str) -> tuple[tuple[Node, ...], tuple[Node | None, Node]]:
    """The shape, width and element of an operand for each element (e), column (c) or row (r)."""
    m, n = size("m"), size("n")
    (row,) = axes_of([m])
    if name[0] == "r":
        return (m,), (None, load(name, row))
    return (
        ((n,), (n, load(name, COLUMN)))
        if name[0] == "c"
        else ((m, n), (n, load(name, row, COLUMN)))
    )


def broadcastable(given: Mapping[str, Any]) -> dict[str, Tensor]:
    return {n: t[:, None] if n[0] == "r" else t for n, t in given.items() if t is not None}


class FusedRows(FormulaOperator):
    name, summary = "fused_rows", "a formula of matrices e[m, n], and vectors c[n] and r[m]"
    size_names, request_sizes = ("m", "n"), ("m",)
    arguments = (*numbered("e", 4), *numbered("c", 4), *numbered("r", 2))
    optional, results_vary = arguments[1:], True
    options: ClassVar = formula_options("c0*(e0*rsqrt(mean(e0*e0)+1e-6))")
    defaults = {
        "cuda": Defaults("bf16", [(m, 4096) for m in (1, 16, 2048)]),
        "cpu": Defaults("fp32", [(m, 2048) for m in (1, 256)]),
    }

    def build(self, workload: Workload) -> Graph:
        terms, (m, n) = self.results_of(workload), map(size, self.size_names)
        operands = {name: matrix_operand(name) for name in self.arguments}
        if len(terms) > MOST_RESULTS or not self.used(workload, ["e0"]):
            raise ValueError(f"the formula must read e0, and have at most {MOST_RESULTS} results")
        rows = Rows((m,), {name: own for name, (_, own) in operands.items()})
        names = [rows.result(f"y{at}", each, n).name for at, each in enumerate(terms)]
        return self.assembled(
            [
                self.parameter(workload, own, *operands[own][0])
                for own in self.used(workload, operands)
            ],
            [self.parameter(workload, name, m, n) for name in names],
            rows.stages,
        )

    def sizes_of(self, given: Mapping[str, Any]) -> Sequence[Any]:
        return [*given["e0"].shape]

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        from tuner.ops.formulas.in_torch import evaluated

        given = broadcastable(dict(zip(self.arguments, arguments, strict=True)))
        return self.rounded(workload, evaluated(self.results_of(workload), given))
