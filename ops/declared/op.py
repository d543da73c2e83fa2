"""An operator, from nothing but its graph for each type."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from tuner.ops.core.operator import Call, Defaults
from tuner.ops.core.workload import Workload, format_pairs
from tuner.ops.declared import bounds
from tuner.ops.declared.arguments import described
from tuner.ops.declared.base import Derived
from tuner.ops.declared.graph import Graph


@dataclass(frozen=True)
class Declaration:
    """All that a user has said of an operator. If it is refused, it has a `fault` and no graphs."""

    name: str
    summary: str
    size_names: tuple[str, ...]
    graphs: Mapping[str, Graph]  # by dtype
    examples: Mapping[str, float]  # of its numbers, for verification
    reference: Callable[..., Any] | None = None
    fault: str | None = None


class DeclaredOperator(Derived):
    def __init__(self, declaration: Declaration) -> None:
        self.graphs = declaration.graphs
        self._inputs = next((graph.inputs for graph in self.graphs.values()), ())
        self.name, self.dtypes = declaration.name, tuple(self.graphs)
        self.size_names = self.request_sizes = declaration.size_names
        self.arguments = tuple(own.name for own in self._inputs)
        self.strided = tuple(own.name for own in self._inputs if own.strides)
        self.adopt(declaration)
        usual = {"cuda": "bf16", "cpu": "fp32"}
        self.defaults = {
            target: Defaults(dtype if dtype in self.graphs else next(iter(self.graphs), dtype), ())
            for target, dtype in usual.items()
        }

    def adopt(self, declaration: Declaration) -> None:
        """Take what a declaration of the same graphs says beside them."""
        self.declaration, self.summary = declaration, declaration.fault or declaration.summary
        self.own_reference = declaration.reference
        self.scalars = {
            own.name: float(declaration.examples.get(own.name, 0.75 if own.dtype == "fp32" else 1))
            for own in self._inputs
            if not own.shape
        }

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes with whatever the operator computes."""
        graphs = [(dtype, graph.digests) for dtype, graph in sorted(self.graphs.items())]
        return hashlib.sha256(repr((self.size_names, graphs)).encode()).hexdigest()[:16]

    @cached_property
    def example(self) -> Workload:
        return Workload(self.name, tuple((name, 1) for name in self.size_names), self.dtypes[0])

    def graph(self, workload: Workload) -> Graph:
        return self.graphs[workload.dtype]

    def check_usable(self) -> None:
        if self.declaration.fault:
            raise ValueError(f"{self.name}: {self.declaration.fault}")

    def workload(self, *arguments: Any, **keywords: Any) -> Workload:
        self.check_usable()
        return super().workload(*arguments, **keywords)

    def flaw(self, workload: Workload) -> str | None:
        """torch's symbolic sizes are checked when they have values."""
        is_known = all(type(size) is int for _, size in workload.sizes)
        return _flaw(self, workload) if is_known else None

    def call_options(self, workload: Workload) -> dict[str, object]:
        """torch caches compiled graphs by their calls, so an edit must change the call."""
        return {"declaration": self.fingerprint}

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        if options.get("declaration", self.fingerprint) != self.fingerprint:
            raise ValueError(f"this program was traced with another declaration of {self.name}")
        dtype, sizes, shapes = described(self.graphs, arguments)
        return Call(
            self.checked({name: sizes[name] for name in self.size_names}, dtype, {}), shapes
        )


@lru_cache(4096)
def _flaw(op: DeclaredOperator, workload: Workload) -> str | None:
    graph, sizes = op.graphs[workload.dtype], workload.shape
    where = f"{op.name} at {format_pairs(sizes)}"
    for tensor in (*graph.inputs, *graph.results):
        if min(shape := tensor.sized(sizes), default=0) < 0:
            return f"{where}: {tensor.name} would have the shape {shape}"
    failed = (check.fault for check in graph.checks if not bounds.holds(check, sizes))
    return next((f"{where}: {fault}" for fault in failed), None)
