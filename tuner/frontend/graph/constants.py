"""The values of a graph's nodes that depend on none of its inputs, as a `tril` of ones does."""

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from tuner.frontend.graph.values import value_of

_MOST_ELEMENTS = 1 << 26  # in any tensor on the way


def constant_of(node: Node) -> Tensor | None:
    """None if it depends on an input, on a size that varies, or on chance."""
    needed, waiting = set[Node](), [node]
    while waiting:
        if (own := waiting.pop()) not in needed:
            if not _is_computable(own):
                return None
            needed.add(own)
            waiting += own.all_input_nodes
    values: dict[Node, Tensor] = {}
    for own in sorted(needed):
        given, named = map_arg((own.args, own.kwargs), values.__getitem__)
        values[own] = own.target(*given, **named)  # type: ignore[operator]
    return values[node]


def _is_computable(node: Node) -> bool:
    value, tags = value_of(node), getattr(node.target, "tags", None)
    if tags is None or torch.Tag.nondeterministic_seeded in tags or not isinstance(value, Tensor):
        return False
    return isinstance(count := value.numel(), int) and count <= _MOST_ELEMENTS
