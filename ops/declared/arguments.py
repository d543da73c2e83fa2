"""From a call's tensors to a declared operator's type, its sizes and its results' shapes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tuner.ops.core.dtypes import DTYPES, find_dtype
from tuner.ops.declared.graph import Graph, Parameter
from tuner.ops.declared.nodes import Node, size_of, walk

Shape = tuple[Any, ...]


def described(
    graphs: Mapping[str, Graph], arguments: Sequence[Any]
) -> tuple[str, dict[str, Any], tuple[Shape, ...]]:
    """If a tensor's first dimension is a size, it may come as several, which the results keep."""
    dtype = _dtype(graphs, arguments)
    graph = graphs[dtype]
    given = {
        own: tuple(t.shape) for own, t in zip(graph.inputs, arguments, strict=True) if own.shape
    }
    inner = {extent for own in (*graph.inputs, *graph.results) for extent in own.shape[1:]}
    for own, shape in given.items():
        if len(shape) > len(own.shape) and own.shape[0] in inner:  # it is no count of rows
            raise ValueError(f"{own.name} has shape {shape}; it must be {_spelt(own)}")
    folded = {own: _folded(own, shape) for own, shape in given.items()}
    sizes = {f"{own.name}.{at}": n for own, shape in folded.items() for at, n in enumerate(shape)}
    for name, formula in graph.sizes:
        sizes[name] = size_of(formula, sizes)
    leading: dict[Node, tuple[Parameter, Shape]] = {}
    for own, shape in given.items():
        if folded[own] != own.sized(sizes):
            raise ValueError(_mismatch(graph, own, given, sizes))
        if len(shape) > len(own.shape):
            ours = shape[: len(shape) - len(own.shape) + 1]
            other, its = leading.setdefault(own.shape[0], (own, ours))
            if its != ours:
                raise ValueError(
                    f"{own.name} has shape {shape}; it must start with {its}, to match"
                    f" {other.name}, which has shape {given[other]}"
                )

    def result_shape(own: Parameter) -> Shape:
        first, *rest = own.sized(sizes)
        start = leading[own.shape[0]][1] if own.shape[0] in leading else (first,)
        return () if own.has_no_dimensions else (*start, *rest)

    return dtype, sizes, tuple(map(result_shape, graph.results))


def _dtype(graphs: Mapping[str, Graph], arguments: Sequence[Any]) -> str:
    """The type whose declaration takes these tensors."""
    inputs = {dtype: graph.inputs for dtype, graph in graphs.items()}
    lead = None  # the tensor that has narrowed the choice
    for at, tensor in enumerate(arguments):
        own = next(iter(inputs.values()))[at]
        if not own.shape:
            continue
        if tensor is None:
            raise TypeError(f"{own.name} must be a torch.Tensor, not None")
        left = {name: v for name, v in inputs.items() if v[at].dtype == find_dtype(tensor.dtype)}
        if not left:
            wanted = " or ".join(
                dict.fromkeys(str(DTYPES[v[at].dtype].torch) for v in inputs.values())
            )
            lead = lead if len({graph.inputs[at].dtype for graph in graphs.values()}) > 1 else None
            raise ValueError(
                f"{own.name} has dtype {tensor.dtype}; it must be {wanted}{lead or ''}"
            )
        if len(left) < len(inputs):
            lead = f", since {own.name} has dtype {tensor.dtype}"
        inputs = left
    return next(iter(inputs))


def _folded(own: Parameter, shape: Shape) -> Shape:
    extra = len(shape) - len(own.shape)
    if own.has_no_dimensions and not shape:
        return (1,)
    if own.has_no_dimensions or extra < 0 or (extra and own.shape[0].op != "size"):
        raise ValueError(f"{own.name} has shape {shape}; it must be {_spelt(own)}")
    return math.prod(shape[: extra + 1]), *shape[extra + 1 :]


def _spelt(own: Parameter) -> str:
    return str([] if own.has_no_dimensions else list(own.shape))


def _mismatch(
    graph: Graph, own: Parameter, given: Mapping[Parameter, Shape], sizes: Mapping[str, Any]
) -> str:
    """Name the tensor that is wrong, and those that gave the sizes which it disagrees with."""
    pairs = zip(own.shape, _folded(own, given[own]), strict=True)
    wrong = [extent for extent, n in pairs if size_of(extent, sizes) != n]
    formulas = [dict(graph.sizes)[node.tag] for node in walk(*wrong) if node.op == "size"]
    sources = {node.tag.partition(".")[0] for node in walk(*formulas) if node.op == "size"}
    others = [
        f"{t.name}, which has shape {given[t]}" for t in given if t.name in sources - {own.name}
    ]
    reason = f", which is {own.sized(sizes)} to match {' and '.join(others)}" if others else ""
    return f"{own.name} has shape {given[own]}; it must be {_spelt(own)}{reason}"
