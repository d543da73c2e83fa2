"""What a traced graph says of its values. Nothing here adds a guard on a size."""

from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tuner.ops.core.dtypes import FLOATS, find_dtype
from tuner.ops.core.inductor_internals import expression, hint
from tuner.schedules import template

aten, prims = torch.ops.aten, torch.ops.prims
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)


def value_of(node: Any) -> Any:
    """A node's fake tensor or symbolic number. Anything else stands for itself."""
    return node.meta.get("val") if isinstance(node, Node) else node


def shape_of(node: Node) -> tuple[Any, ...]:
    """Each size is an int or a SymPy expression."""
    return tuple(map(expression, value_of(node).shape))


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def is_float(node: Any) -> bool:
    """Whether it is a tensor that kernels take: of floats, not empty, and of known sizes."""
    value = value_of(node)
    return (
        isinstance(value, Tensor)
        and find_dtype(value.dtype) in FLOATS
        and value.device.type in ("cpu", "cuda")
        and value.layout == torch.strided
        and all(map(hint, value.shape))
    )


def is_dense(tensor: Tensor, order: Sequence[int]) -> bool:
    """Whether it would be contiguous with its dimensions in this order."""
    both = tensor.shape, tensor.stride()
    return template.is_contiguous(*(tuple(expression(own[at]) for at in order) for own in both))


def is_contiguous(node: Node) -> bool:
    return is_dense(value_of(node), range(value_of(node).dim()))


def has_dense_rows(node: Node) -> bool:
    return bool(expression(value_of(node).stride(-1)) == 1)


def is_last(node: Node, dims: int | Sequence[int] | None) -> bool:
    """Whether these dimensions of a tensor are its last alone."""
    rank = len(shape_of(node))
    return [dim % rank for dim in ([dims] if isinstance(dims, int) else dims or ())] == [rank - 1]


def before_reshapes(node: Node) -> Node:
    while is_call(node, *RESHAPES, aten.unsqueeze.default):
        node = node.all_input_nodes[0]
    return node


def is_returned(node: Node) -> bool:
    """Whether the graph's caller gets it, or a view of it."""
    views = (
        u
        for u in node.users
        if getattr(u.target, "is_view", False) or is_call(u, getitem, *RESHAPES)
    )
    return any(user.op == "output" for user in node.users) or any(map(is_returned, views))


def arguments_of(node: Node) -> dict[str, Any]:
    """A call's arguments by name, defaults included."""
    target: Any = node.target
    given = dict(zip((own.name for own in target._schema.arguments), node.args, strict=False))
    defaults = {own.name: own.default_value for own in target._schema.arguments}
    return defaults | given | dict(node.kwargs)
