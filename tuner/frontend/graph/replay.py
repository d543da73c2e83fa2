"""The nodes of Dynamo's graph. A stretch is read as `patch` reads a module: on symbols."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tuner.ops.core.inductor_internals import expression
from tuner.patching.formulas import OWN_TYPE, Formula, Symbol, Tape, Untraceable, term
from tuner.patching.tracing import is_torchs_own

_OPERATORS = (
    operator.add, operator.mul, operator.truediv, operator.itruediv, operator.pow, operator.invert,
    operator.getitem,
)  # fmt: skip


def example_of(node: Any) -> Any:
    """A node's fake value in Dynamo's graph. Anything else stands for itself."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def name_of(node: Any) -> str:
    """The function or the method that a node calls."""
    if not isinstance(node, Node) or not node.op.startswith("call"):
        return ""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def between(first: Node, last: Node) -> list[Node]:
    """The nodes after one, and before a later one."""
    nodes = []
    while (first := first.next) is not last:
        nodes.append(first)
    return nodes


def added(origin: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Add a call, or that of a method by its name, right after its origin and its inputs."""
    graph, inputs, is_method = origin.graph, [origin], isinstance(target, str)
    map_arg((args, kwargs), inputs.append)
    with graph.inserting_after(max(inputs)):
        node = graph.create_node(
            "call_method" if is_method else "call_function", target, args, kwargs
        )
    given, named = map_arg((args, kwargs), example_of)
    with example_of(origin).fake_mode:
        example = (getattr(Tensor, target) if is_method else target)(*given, **named)
    node.meta = {
        "example_value": example,
        "nn_module_stack": origin.meta.get("nn_module_stack", {}),
    }
    return node


class Replay:
    """A tensor from outside the stretch is `("own", name)`, and cannot be written to."""

    def __init__(self, tape: Tape, known: dict[Node, Any] | None = None) -> None:
        self.tape, self._known = tape, known or {}
        self.outside: dict[str, Node] = {}

    def run(self, nodes: Iterable[Node]) -> bool:
        """Whether formulas can say all that these nodes do to tensors."""
        try:
            for node in nodes:
                if not _only_reads(node):
                    self._known[node] = self._called(node)
        except (Untraceable, Exception):  # a symbol may be given arguments that it does not take
            return False
        return True

    def formula(self, node: Node) -> Formula:
        return self.value(node).formula

    def value(self, node: Node) -> Any:
        """A dynamic float gets a guard. A dynamic size is its expression, as text."""
        if node in self._known:
            return self._known[node]
        if isinstance(example := example_of(node), SymFloat):
            return guard_scalar(example)
        if isinstance(example, int | SymInt):
            return size if isinstance(size := expression(example), int) else str(size)
        if not isinstance(example, Tensor):
            raise Untraceable
        self.outside[node.name] = node
        return Symbol(self.tape, term("own", node.name), example.dtype == torch.float32)

    def _called(self, node: Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self.value)
        given: Any = [*map(_typed, args)]
        named = {name: _typed(value) for name, value in kwargs.items()}
        target: Any = node.target
        if node.op == "call_method":
            return getattr(given[0], target)(*given[1:], **named)
        if target in _OPERATORS:
            return target(*given)
        if not is_torchs_own(target):
            raise Untraceable
        return self.tape.apply(target.__name__, *given, **named)


def _typed(value: Any) -> Any:
    return OWN_TYPE if value is torch.bfloat16 or value is torch.float16 else value


def _only_reads(node: Node) -> bool:
    """Whether it makes no tensor and changes none, as when it asks for a size."""
    example = example_of(node)
    if isinstance(example, int | SymInt | SymFloat | torch.Size):
        return True
    return not isinstance(example, Tensor) and (node.target is getattr or not node.all_input_nodes)
