"""Evaluate a graph in torch: in fp32 for a miss, and in float64 to verify a kernel."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.low_precision import LARGEST
from tuner.ops.declared.graph import Graph, Stage
from tuner.ops.declared.nodes import OPERATIONS, Node, identity, size_of

_MOST_POINTS = 1 << 24  # of a stage's loops that are evaluated at once, which bounds the memory
_FUNCTIONS: dict[str, Callable[..., Tensor]] = OPERATIONS | {
    "div": torch.div, "min": torch.minimum, "max": torch.maximum, "not": torch.logical_not,
    "select": torch.where, "nearest": torch.round, "to_int": Tensor.long,
    "to_int32": Tensor.long,
    "clamp": lambda index, extent: torch.minimum(index, extent - 1).clamp(min=0),
}  # fmt: skip
_FUNCTIONS["inside"] = _FUNCTIONS["clamp"]
_REDUCTIONS = {"add": torch.sum, "mul": torch.prod, "max": torch.amax, "min": torch.amin}

Ranges = dict[Node, tuple[Any, Any]]  # each axis's first index, and how many there are
Value = Any  # a tensor with a dimension for each axis, of one where it does not vary


def rounded(value: Tensor, dtype: str) -> Tensor:
    """A copy in a stored type. fp8 saturates."""
    value = value.clamp(-LARGEST[dtype], LARGEST[dtype]) if dtype == "fp8" else value
    return value.to(DTYPES[dtype].torch, copy=True, memory_format=torch.contiguous_format)


class Evaluation:
    """The arguments must have their declared shapes. Every float is computed in `precision`."""

    def __init__(
        self,
        graph: Graph,
        sizes: Mapping[str, Any],
        arguments: Sequence[Any],
        precision: torch.dtype,
    ) -> None:
        self._graph, self._sizes = graph, sizes
        self._types = {"float": precision, "int": torch.int64, "bool": torch.bool}
        self._device = next(t.device for t in arguments if isinstance(t, Tensor))
        self._inputs = {own.name: value for own, value in zip(graph.inputs, arguments, strict=True)}
        self._stages: dict[str, Value] = {}

    def results(self) -> list[Value]:
        """The results, not yet rounded."""
        for stage in self._graph.stages:
            axes = *stage.axes, *stage.reduced
            whole = self._part(stage, {a: (0, size_of(a.args[0], self._sizes)) for a in axes})
            shape = [size_of(extent, self._sizes) for extent in stage.shape]
            whole = self.moved(partial(torch.reshape, shape=shape), whole)
            self._stages[stage.name] = self._scattered(stage, whole) if stage.destination else whole
        return [self._stages[result.name] for result in self._graph.results]

    # A subclass follows more than the value through these five.

    def exact(self, tensor: Tensor) -> Value:
        return tensor

    def moved(self, function: Callable[..., Tensor], *values: Value) -> Value:
        """Apply a function that only rearranges elements."""
        return function(*values)

    def applied(self, op: str, function: Callable[..., Tensor], *values: Value) -> Value:
        return function(*values)

    def gathered(self, source: Value, indices: Sequence[Value]) -> Value:
        return source[tuple(indices)]

    def reduced(self, op: str, function: Callable[..., Tensor], count: int, *terms: Value) -> Value:
        """Apply a reduction of `count` terms, each of which may be the product of two."""
        return function(*terms)

    def _scattered(self, stage: Stage, value: Value) -> Value:
        """The result that a stage is written into. What it leaves alone is NaN."""
        plain = Evaluation(self._graph, self._sizes, [*self._inputs.values()], torch.float32)
        ranges = {a: (0, size_of(a.args[0], self._sizes)) for a in stage.axes}
        places = tuple(plain._value(index, ranges, {}) for index in stage.destination)
        (shape,) = (own.sized(self._sizes) for own in self._graph.results if own.name == stage.name)
        return self.moved(lambda t: t.new_full(shape, math.nan).index_put_(places, t), value)

    def _part(self, stage: Stage, ranges: Ranges) -> Value:
        """The stage's elements within some ranges, by halves if there are too many."""
        body, kept = stage.body, len(stage.axes)
        counts = [count for _, count in ranges.values()]
        if 0 in counts:
            empty = identity(body.tag if stage.reduced else "add", body.kind)
            return self.exact(self._filled(empty.tag, body.kind, counts[:kept]))
        terms = _factors(body) if stage.reduced else (body,)
        spans = [term.axes for term in terms] + [set(stage.axes)] if terms[1:] else [set(ranges)]
        widest = max(spans, key=lambda span: math.prod(ranges[each][1] for each in span))
        if math.prod(ranges[each][1] for each in widest) > _MOST_POINTS:
            return self._by_halves(
                stage, ranges, next(a for a in ranges if a in widest and ranges[a][1] > 1)
            )
        known: dict[Node, Value] = {}
        values = [self._value(term, ranges, known) for term in terms]
        if terms[1:]:
            axes, count = list(range(len(ranges))), math.prod(counts[kept:])
            return self.reduced(
                "add", lambda a, b: torch.einsum(a, axes, b, axes, axes[:kept]), count, *values
            )
        whole = self.moved(lambda value: value.expand(counts), *values)
        if not stage.reduced:
            return whole
        reduce: Any = _REDUCTIONS[body.tag]
        count = math.prod(counts[kept:])
        return self.reduced(body.tag, lambda value: reduce(value.flatten(kept), -1), count, whole)

    def _by_halves(self, stage: Stage, ranges: Ranges, along: Node) -> Value:
        first, count = ranges[along]
        halves = (first, count // 2), (first + count // 2, count - count // 2)
        parts = [self._part(stage, ranges | {along: half}) for half in halves]
        if along in stage.reduced:
            return self.applied(stage.body.tag, _FUNCTIONS[stage.body.tag], *parts)
        return self.moved(lambda *both: torch.cat(both, stage.axes.index(along)), *parts)

    def _filled(self, number: Any, kind: str, shape: Sequence[int]) -> Tensor:
        return torch.full(shape, number, dtype=self._types[kind], device=self._device)

    def _value(self, node: Node, ranges: Ranges, known: dict[Node, Value]) -> Value:
        if node not in known:
            known[node] = self._computed(node, ranges, known)
        return known[node]

    def _computed(self, node: Node, ranges: Ranges, known: dict[Node, Value]) -> Value:
        if node.op in ("const", "size", "scalar"):
            number = self._inputs[node.tag] if node.op == "scalar" else size_of(node, self._sizes)
            return self.exact(self._filled(number, node.kind, [1] * len(ranges)))
        if node.op == "axis":
            first, count = ranges[node]
            shape = [count if each is node else 1 for each in ranges]
            return self.exact(torch.arange(first, first + count, device=self._device).view(shape))
        if node.op == "load":
            return self._loaded(node, ranges, known)
        function = _FUNCTIONS.get(node.op) or getattr(torch, node.op, None)
        if node.op in ("to_float", "round"):
            function = partial(_converted, through=node.tag, to=self._types["float"])
        assert function
        return self.applied(node.op, function, *(self._value(a, ranges, known) for a in node.args))

    def _loaded(self, node: Node, ranges: Ranges, known: dict[Node, Value]) -> Value:
        source = self._stages.get(node.tag)
        source = self.exact(self._inputs[node.tag]) if source is None else source
        axes = [index for index in node.args if not index.is_size]
        if axes and len(set(axes) & set(ranges)) == len(axes):  # a view will do
            places = tuple(
                size_of(i, self._sizes) if i.is_size else slice(ranges[i][0], sum(ranges[i]))
                for i in node.args
            )
            order = [axes.index(each) for each in ranges if each in axes]
            gaps = tuple(slice(None) if each in axes else None for each in ranges)
            value = self.moved(lambda t: t[places].permute(order)[gaps], source)
        else:
            value = self.gathered(source, [self._value(i, ranges, known) for i in node.args])
        return self.moved(lambda t: t.to(self._types[node.kind]), value)


def _converted(value: Tensor, through: str | None, to: torch.dtype) -> Tensor:
    return (rounded(value, through) if through else value).to(to)


def _factors(reduction: Node) -> tuple[Node, ...]:
    """Two factors if it is a matrix product, and otherwise its one term."""
    term, *axes = reduction.args
    if (reduction.tag, term.op, term.kind) == ("add", "mul", "float"):
        a, b = (factor.axes for factor in term.args)
        if a - b and b - a and set(axes) <= a & b:
            return term.args
    return (term,)
