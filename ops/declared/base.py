"""An operator whose kernels are lowered from its declaration: a user's, or one of our own."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.operator import Operand, Operator, Tensors, Tolerance
from tuner.ops.core.workload import Workload
from tuner.ops.declared.graph import Graph
from tuner.ops.declared.nodes import loads, points, walk
from tuner.ops.declared.product import Product, ProductForm, product_of

if TYPE_CHECKING:
    from torch import Generator, Tensor
    from tvm.tirx import PrimFunc

    from tuner.ops.declared.verification import Verifier


class GraphOperator(Operator):
    """Floats are computed in fp32, and each result is rounded once."""

    own_reference: Callable[..., Any] | None = None  # to verify against, in place of the graph
    fixed_sizes: ClassVar[tuple[str, ...]] = ()  # those that are constants in its graph

    @abstractmethod
    def graph(self, workload: Workload) -> Graph:
        """Its declaration, as the templates read it."""

    def product(self, workload: Workload) -> Product | None:
        return product_of(self.graph(workload))

    def as_product(self, workload: Workload) -> tuple[ProductForm, Sequence[int]] | None:
        """If a GEMM's main loop can compute it, its form and its M, N and K."""
        return None

    def is_by_rows(self, workload: Workload) -> bool:
        """False if it reduces both rows and groups within them, which no generic kernel does."""
        return True

    def tolerance(self, workload: Workload) -> Tolerance:
        """`excusing_ties` has the real one, which differs from element to element."""
        return Tolerance(0, 0)

    def fill(self, workload: Workload, inputs: Tensors, generator: Generator) -> None:
        self._verifier(workload).fill(inputs, generator)

    def reference(self, workload: Workload, inputs: Tensors) -> tuple[Tensor, ...]:
        return self._verifier(workload).expected(inputs)

    def excusing_ties(
        self, workload: Workload, inputs: Tensors, outputs: Tensors, expected: Tensors
    ) -> Tensors:
        from tuner.ops.declared.verification import excusing

        return list(map(excusing, outputs, expected))

    def _verifier(self, workload: Workload) -> Verifier:
        from tuner.ops.declared.verification import Verifier

        weights = product.weights if (product := self.product(workload)) else ()
        is_fast = bool(product and workload.options.get("fast_accum"))
        return Verifier(self.graph(workload), workload.shape, self.own_reference, weights, is_fast)


class Derived(GraphOperator):
    """Its operands and its costs follow from its graph, which takes no TVM to have."""

    def declaration_text(self, workload: Workload) -> str:
        stages = self.graph(workload).stages
        return "\n".join(f"{stage.load()} = {stage.body}" for stage in stages)

    def as_product(self, workload: Workload) -> tuple[ProductForm, Sequence[int]] | None:
        if not (product := self.product(workload)):
            return None
        (m, k), (_, n) = (own.sized(workload.shape) for own in (product.x, product.result))
        return product.form(workload.shape), (m, n, k)

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        graph = self.graph(workload)
        weights = (product := self.product(workload)) and product.weights
        return tuple(
            Operand(own.name, own.sized(workload.shape), own.dtype, own in (weights or ()))
            for own in graph.inputs
        )

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        results = self.graph(workload).results
        return tuple(Operand(own.name, own.sized(workload.shape), own.dtype) for own in results)

    def flops(self, workload: Workload) -> int:
        return sum(
            points(node.args[0].axes if node.op == "reduce" else node.axes, workload.shape)
            for node in walk(*(stage.body for stage in self.graph(workload).stages))
            if node.kind == "float" and node.op not in ("load", "const", "scalar")
        )

    def traffic(self, workload: Workload) -> int:
        """A gather may read only a little of its tensor."""
        found = loads(*(stage.body for stage in self.graph(workload).stages))
        read = {t.name: 0 for t in self.inputs(workload)}
        for load in (load for load in found if load.tag in read):
            read[load.tag] += points(load.axes, workload.shape)
        return sum(
            min(t.numel, read.get(t.name, t.numel)) * DTYPES[t.dtype].itemsize
            for t in self.operands(workload)
        )


class BuiltIn(GraphOperator):
    """It also states its operands and its rows, since a server must do without TVM's compiler."""

    reductions: ClassVar[int] = 0  # passes over a row that come before its result
    has_codes: ClassVar[bool] = False  # whether `declare` takes `typed`, as `quantize` does

    def graph(self, workload: Workload) -> Graph:
        return _graph(self, workload.resized(dict.fromkeys(self.size_names, 0)))

    def rows(self, workload: Workload) -> tuple[int, int, int]:
        """How many rows its kernels work on, their width, and their `reductions`."""
        *rows, width = workload.shape.values()
        return rows[0] if rows else 1, width, self.reductions

    def widest_pass(self, workload: Workload) -> int:
        """The most elements that its declaration reads or writes along one of those rows."""
        return self.rows(workload)[1]


def read_own(function: PrimFunc, dtype: str) -> Graph:
    """Read one of our own declarations, whose sizes are the variables in its shapes."""
    from tvm.tirx import Var

    from tuner.ops.declared.reading import read

    extents = (extent for each in function.params for extent in getattr(each, "shape", ()))
    return read(function, {size.name: size for size in extents if isinstance(size, Var)}, dtype)


@lru_cache(256)
def _graph(op: BuiltIn, workload: Workload) -> Graph:
    declare = import_module(op.declaration_module).declare
    function = declare(op, workload, typed=True) if op.has_codes else declare(op, workload)
    return read_own(function, workload.dtype)
