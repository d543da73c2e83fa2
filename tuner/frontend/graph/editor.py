"""Changes to a traced graph, which keep its order and its fake values right."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Self

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node, map_arg

from tuner.api.torch_ops import with_packed
from tuner.frontend.graph.values import (
    RESHAPES,
    arguments_of,
    aten,
    before_reshapes,
    is_call,
    shape_of,
    value_of,
)
from tuner.ops import OPERATORS, Operator, Workload
from tuner.ops.core.inductor_internals import (
    auto_functionalized,
    expression,
    hint,
)


@dataclass(frozen=True)
class Invocation:
    """A call of an operator, which may or may not be put into the graph."""

    name: str
    tensors: Mapping[str, Any]  # nodes, and any numbers
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, node: Any) -> Self | None:
        """The call that a node was made for, with the inputs that the node has now."""
        found: Self | None = node.meta.get("tuner") if isinstance(node, Node) else None
        if found is None:
            return None
        given = node.kwargs if found.op.written else arguments_of(node)
        return replace(found, tensors={name: given[name] for name in found.op.arguments})

    @classmethod
    def traced(cls, node: Any, *names: str) -> Self | None:
        """The call of a node that the model's own code has made, to one of these operators."""
        targets = {getattr(torch.ops.tuner, name).default: name for name in names}
        if not is_call(node, *targets) or "tuner" in node.meta:
            return None
        given, name = arguments_of(node), targets[node.target]
        tensors = {own: given.pop(own) for own in OPERATORS[name].arguments}
        return cls(name, tensors, {own: value for own, value in given.items() if value})

    @property
    def op(self) -> Operator:
        return OPERATORS[self.name]

    @property
    def device(self) -> torch.device:
        place: torch.device = value_of(self.tensors[self.op.arguments[0]]).device
        return place

    @property
    def workload(self) -> Workload:
        """At the sizes of the call that is being compiled. It raises if the operator refuses."""

        def sized(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            shape: Any = [*map(hint, value.shape)]
            return torch.empty(shape, dtype=value.dtype, device="meta")

        given = [sized(value_of(self.tensors.get(name))) for name in self.op.arguments]
        options = dict(self.options)
        given = with_packed(self.op, given, options.pop("packing", None))
        return self.op.describe(given, options).workload


class Editor:
    """A new node goes right after the last of its inputs. What is never used is removed later."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._inputs = graph.find_nodes(op="placeholder")
        values = (value_of(node) for node in graph.nodes)
        self._mode = next((t.fake_mode for t in values if hasattr(t, "fake_mode")), None)
        self._shared: dict[object, Node] = {}

    def add(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        inputs = [*self._inputs[-1:]]
        map_arg((args, kwargs), inputs.append)
        with self.graph.inserting_after(max(inputs)):
            node = self.graph.call_function(target, args, kwargs)
        given, named = map_arg((args, kwargs), value_of)
        assert self._mode
        with self._mode:
            node.meta["val"] = target(*given, **named)
        return node

    def shared(self, target: Callable[..., Any], *args: Any) -> Node:
        """Like `add`, but the same call is made only once."""
        key = target, repr(args)
        if key not in self._shared or self._shared[key]._erased:
            self._shared[key] = self.add(target, *args)
        return self._shared[key]

    def size(self, size: int | SymInt) -> int | Node:
        """A size as an argument. The graph must have it, as a number or as a dimension."""
        if isinstance(wanted := expression(size), int):
            return wanted
        for node in self.graph.nodes:
            value = value_of(node)
            if isinstance(value, SymInt) and expression(value) == wanted:
                return node  # type: ignore[no-any-return]
            if isinstance(value, Tensor) and wanted in shape_of(node):
                return self.shared(aten.sym_size.int, node, shape_of(node).index(wanted))
        raise AssertionError(f"no node has the size {size}")

    def reshaped(self, node: Node, *shape: int | SymInt) -> Node:
        """One size may be -1."""
        base = before_reshapes(node)
        if shape_of(base) == tuple(map(expression, shape)):
            return base
        return self.shared(aten.reshape.default, base, [*map(self.size, shape)])

    def call(self, call: Invocation, origins: Iterable[Node]) -> list[Node]:
        """Add a call. Its results are followed by the new values of any tensors that it writes."""
        op, target = call.op, getattr(torch.ops.tuner, call.name).default
        given = {name: call.tensors.get(name) for name in op.arguments}
        if op.written:
            node = self.add(auto_functionalized, target, **given, **call.options)
        else:
            node = self.add(target, *given.values(), **call.options)
        mark(node, call, origins)
        if isinstance(value_of(node), Tensor):
            return [node]
        return [self.add(operator.getitem, node, at) for at in range(len(value_of(node)))]

    def replace(self, old: Sequence[Node], new: Sequence[Node]) -> None:
        """Give the users of some nodes others, reshaped to suit. See `can_replace`."""
        replacements = []
        for before, after in zip(old, new, strict=True):
            if shape_of(after) != shape_of(before):
                after = self.reshaped(after, *value_of(before).shape)
            before.replace_all_uses_with(after)
            replacements.append(after)
        self._erase_unused(old)
        for node in replacements:
            _move_users_after(node)

    def _erase_unused(self, nodes: Iterable[Node]) -> None:
        waiting = [*nodes]
        while waiting:
            node = waiting.pop()
            if not (node.users or node._erased or node.is_impure()):
                waiting += node.all_input_nodes
                self.graph.erase_node(node)


def mark(node: Node, call: Invocation, origins: Iterable[Node]) -> None:
    """Say what a node calls, and that it is from the innermost module that has all its origins."""
    stacks = [[*own.meta.get("nn_module_stack", {}).items()] for own in origins]
    shared = takewhile(
        lambda level: len({key for key, _ in level}) == 1, zip(*stacks, strict=False)
    )
    node.meta |= {"tuner": call, "nn_module_stack": dict(level[0] for level in shared)}


def readers_of(node: Node) -> Iterator[Node]:
    """Its users, but for reshapes, which can be moved: theirs stand in for them."""
    for user in node.users:
        yield from readers_of(user) if is_call(user, *RESHAPES) else [user]


def can_replace(old: Iterable[Node], inputs: Iterable[Node], gone: Iterable[Node] = ()) -> bool:
    """Whether all that reads these nodes comes after these inputs, but for what will be `gone`."""
    last, skipped = max(inputs), {*gone}
    return all(user > last or user in skipped for node in old for user in readers_of(node))


def _move_users_after(node: Node) -> None:
    for user in [user for user in node.users if user < node]:
        node.append(user)
        _move_users_after(user)
