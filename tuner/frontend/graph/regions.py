"""Regions of a graph that compute along the last dimension, read as the terms of a formula."""

import heapq
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tuner.frontend.graph.values import aten, is_call, is_float, is_last, prims, value_of
from tuner.ops.core.dtypes import find_dtype
from tuner.ops.declared.nodes import Node as Term, const
from tuner.ops.formulas.language import UNARY, term

_ONE = const(1.0)
_POWERS: dict[float, Callable[[Term], Term]] = {
    1: lambda x: x,
    2: lambda x: term("mul", x, x),
    3: lambda x: term("mul", term("mul", x, x), x),
    -0.5: lambda x: term("rsqrt", x),
    0.5: lambda x: term("sqrt", x),
}


def _divided(a: Term, b: Term) -> Term:
    """torch writes SiLU as a division, where a sigmoid takes fewer instructions."""
    power = term("exp", term("neg", a))
    if b in (term("add", power, _ONE), term("add", _ONE, power)):
        return term("mul", a, term("sigmoid", a))
    return term("div", a, b)


def _applying(op: str) -> Callable[..., Term]:
    return lambda *args: term(op, *args)


_MAPS: dict[Any, Callable[..., Term]] = {
    **{getattr(aten, op).default: _applying(op) for op in (*UNARY, "neg")},
    **{getattr(aten, op).Tensor: _applying(op) for op in ("add", "sub", "mul")},
    **{getattr(aten, op).Scalar: _applying(op) for op in ("add", "sub", "mul")},
    aten.div.Tensor: _divided,
    aten.maximum.default: _applying("max"),
    aten.minimum.default: _applying("min"),
    aten.clamp_min.default: _applying("max"),
    aten.clamp_max.default: _applying("min"),
    aten.relu.default: lambda x: term("max", x, const(0.0)),
    aten.reciprocal.default: lambda x: term("div", _ONE, x),
    aten.pow.Tensor_Scalar: lambda x, power: _POWERS[power.tag](x),
}
_TOTALS: dict[Any, str] = {
    aten.mean.dim: "mean",
    aten.sum.dim_IntList: "sum",
    aten.amax.default: "amax",
}
CAST = prims.convert_element_type.default


def number_of(given: Any) -> float | None:
    """The value of a plain number, or of a tensor that is filled with one, if fp32 can hold it."""
    if is_call(given, aten.full.default) and not value_of(given).shape:
        given = (
            given.args[1]
            if value_of(given).dtype == torch.float32 or given.args[1] in (0, 1)
            else None
        )
    return float(given) if type(given) in (int, float) and abs(given) < 2.0**127 else None


def tensors_of(node: Node) -> list[Node]:
    """The tensors that a call reads, other than constants."""
    given = (own for own in node.all_input_nodes if number_of(own) is None)
    return [own for own in given if isinstance(value_of(own), Tensor | tuple | list)]


def is_map(node: Node, dtypes: Iterable[torch.dtype]) -> bool:
    """Whether it is arithmetic on each element.

    Formulas work in fp32, as Inductor's kernels do, so they skip a cast to one of these `dtypes`.
    """
    if is_call(node, CAST):
        return is_float(node.args[0]) and node.args[1] in (*dtypes, torch.float32)
    if not (is_call(node, *_MAPS) and is_float(node)) or node.kwargs or node.args[2:]:
        return False
    if is_call(node, aten.pow.Tensor_Scalar) and number_of(node.args[1]) not in _POWERS:
        return False
    return all(
        number_of(own) is not None or (is_float(own) and value_of(own).dim()) for own in node.args
    )


def is_total(node: Node) -> bool:
    """Whether it is a reduction of each row that keeps its dimension, or one of its two results."""
    if is_call(node, operator.getitem):
        return is_call(node.args[0], aten.var_mean.correction) and is_total(node.all_input_nodes[0])
    if is_call(node, aten.var_mean.correction):
        fits = len(node.args) == 2 and node.kwargs == {"correction": 0, "keepdim": True}
    else:
        fits = is_call(node, *_TOTALS) and node.args[2:] == (True,) and not node.kwargs
    source, dims = (*node.args, None, None)[:2]
    return bool(fits and is_float(source) and value_of(source).dim() and is_last(source, dims))  # type: ignore[arg-type]


def cone(
    root: Node,
    fits: Callable[[Node], bool],
    may_store: Callable[[Node, set[Node], list[Node]], bool] = lambda *_: False,
    sources: Callable[[Node], list[Node]] = tensors_of,
) -> tuple[set[Node], list[Node]]:
    """The nodes that fit and that only the root needs, and the region's results.

    A node that something else reads is in it only if it may be stored, as one more result.
    `may_store` is also given the region's nodes and results so far.
    """
    inside, results, seen = {root}, [root], {*sources(root)}
    waiting = [*map(_Latest, seen)]
    heapq.heapify(waiting)
    while waiting:
        node = heapq.heappop(waiting).node
        is_needed = bool(node.users.keys() - inside)
        if (is_needed and not may_store(node, inside, results)) or not fits(node):
            continue
        inside.add(node)
        results += [node] * is_needed
        for source in {*sources(node)} - seen:
            seen.add(source)
            heapq.heappush(waiting, _Latest(source))
    return inside, results


class _Latest:
    def __init__(self, node: Node) -> None:
        self.node = node

    def __lt__(self, other: "_Latest") -> bool:
        return bool(self.node > other.node)


def term_of(node: Node, read: Callable[[Node], Any]) -> Any:
    """A map or a total, of the terms that `read` gives for its tensors. A view changes nothing."""

    def argument(given: Any) -> Any:
        return read(given) if (number := number_of(given)) is None else const(number)

    first = argument(node.args[0])
    if is_call(node, operator.getitem):
        return first[node.args[1]]
    if is_call(node, aten.var_mean.correction):
        centred = term("sub", first, mean := term("mean", first))
        return term("mean", term("mul", centred, centred)), mean
    if is_call(node, *_TOTALS):
        return term(_TOTALS[node.target], first)
    return _MAPS[node.target](*map(argument, node.args)) if is_call(node, *_MAPS) else first


class Operands(dict[str, Node]):
    """A formula's operands, each named by its kind and numbered in the order of its first use."""

    def term(self, kind: str, node: Node) -> Term:
        alike = {own: name for name, own in self.items() if name[0] == kind}
        name = alike.get(node, f"{kind}{len(alike)}")
        self[name] = node
        return term("operand", tag=name)


def types_option(lead: Node, tensors: Mapping[str, Node]) -> dict[str, str]:
    """The option that names the tensors whose type is not the lead's, if there are any."""
    words = [
        f"{name}:{find_dtype(value_of(node).dtype)}"
        for name, node in sorted(tensors.items())
        if value_of(node).dtype != value_of(lead).dtype
    ]
    return {"types": "+".join(words)} if words else {}


def joined(terms: Sequence[Term]) -> Term:
    return reduce(lambda a, b: term("cat", a, b), terms)
