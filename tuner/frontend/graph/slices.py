"""A slice of rows, such as the last token's, is taken before the layers that work row by row."""

import math
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from tuner.frontend.graph.context import Context
from tuner.frontend.graph.linears import Linear
from tuner.frontend.graph.matrices import VIEWS
from tuner.frontend.graph.quantized import quantizing
from tuner.frontend.graph.regions import cone, is_map, is_total, tensors_of
from tuner.frontend.graph.scaled import is_codes
from tuner.frontend.graph.values import (
    RESHAPES,
    arguments_of,
    aten,
    is_call,
    is_float,
    is_last,
    shape_of,
    value_of,
)


def hoist_slices(context: Context) -> None:
    for node in context.backwards():
        if is_call(node, aten.slice.Tensor, aten.select.int) and is_float(node):
            source, dim = node.all_input_nodes[0], arguments_of(node)["dim"]
            is_fewer = _size(node) != _size(source) and not is_last(source, dim)
            if is_fewer and context.may_change_strides:
                _Slice(context, node).hoist()


class _Slice:
    """A tensor of rows has the sliced tensor's leading sizes, or their product, and any width."""

    def __init__(self, context: Context, node: Node) -> None:
        self._context, self._editor, self._node = context, context.editor, node
        self._source = node.all_input_nodes[0]
        self._lead = shape_of(self._source)[:-1]
        self._fewer: dict[Node, Node] = {}

    def hoist(self) -> None:
        inside, _ = cone(self._node, self._fits, sources=self._sources)
        inside -= {own for own in inside if is_call(own, getitem) and own.args[0] not in inside}
        if not any(map(Linear.of, inside)):
            return
        for node in sorted(inside - {self._node}):
            self._fewer[node] = self._repeated(node)
        self._editor.replace([self._node], [self._fewer[self._source]])

    def _has_rows(self, node: Node) -> bool:
        if is_call(node, aten.var_mean.correction, aten.split.Tensor) or quantizing(node):
            return self._has_rows(node.all_input_nodes[0])
        is_taken = is_float(node) or is_codes(node)
        return is_taken and shape_of(node)[:-1] in (self._lead, (math.prod(self._lead),))

    def _sources(self, node: Node) -> list[Node]:
        return linear.by_rows if (linear := Linear.of(node)) else tensors_of(node)

    def _fits(self, node: Node) -> bool:
        """Whether each row of its result comes from the same row of its inputs."""
        if not (self._has_rows(node) and node.all_input_nodes):
            return False
        if linear := Linear.of(node):
            return linear.bias is None or _is_row(linear.bias)
        if quantizing(node):
            return all(math.prod(shape_of(scale)) == 1 for scale in node.all_input_nodes[1:])
        first = node.all_input_nodes[0]
        if is_map(node, self._context.dtypes):
            rows = shape_of(node)[:-1]
            return all(_is_row(own) or shape_of(own)[:-1] == rows for own in tensors_of(node))
        if is_call(node, aten.split.Tensor):
            return is_last(first, arguments_of(node)["dim"])
        return (is_total(node) or is_call(node, getitem, *VIEWS)) and self._has_rows(first)

    def _repeated(self, node: Node) -> Node:
        """The same call, on the rows that are kept."""
        args: list[Any] = [*node.args]
        if is_call(node, *RESHAPES):
            return self._shaped_like(node, self._kept(args[0]))
        sources = [node.args[0]] if quantizing(node) else self._sources(node)
        for at, own in enumerate(args):
            if own in sources and self._has_rows(own):
                args[at] = self._kept(own)
        new = self._editor.add(node.target, *args, **node.kwargs)  # type: ignore[arg-type]
        new.meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
        return new

    def _kept(self, node: Node) -> Node:
        if node not in self._fewer:
            add, lead = self._editor.add, value_of(self._source).shape[:-1]
            whole = self._editor.reshaped(node, *lead, value_of(node).shape[-1])
            _, dim, *bounds = arguments_of(self._node).values()
            part = add(self._node.target, whole, dim, *bounds)  # type: ignore[arg-type]
            part = add(aten.clone.default, part, memory_format=torch.contiguous_format)
            self._fewer[node] = self._shaped_like(node, part)
        return self._fewer[node]

    def _shaped_like(self, node: Node, rows: Node) -> Node:
        """With as many dimensions as `node` has, so that its users' arguments still hold."""
        lead = [*value_of(self._node).shape[:-1]]
        if is_call(self._node, aten.select.int):
            lead.insert(arguments_of(self._node)["dim"] % (len(self._lead) + 1), 1)
        is_flat = shape_of(node)[:-1] != self._lead
        return self._editor.reshaped(rows, *[-1] if is_flat else lead, value_of(node).shape[-1])


def _size(node: Node) -> Any:
    return math.prod(shape_of(node))


def _is_row(node: Node) -> bool:
    """Whether all rows share it."""
    return math.prod(shape_of(node)[:-1]) == 1
