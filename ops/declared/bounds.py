"""Decide a declaration's checks at given sizes, so that kernels need no checks of their own."""

import math
from collections.abc import Mapping
from typing import Any

from tuner.ops.declared.graph import Check
from tuner.ops.declared.nodes import (
    ON_NUMBERS,
    ONE,
    OPERATIONS,
    Node,
    axis,
    call,
    const,
    every,
    rewritten,
    size_of,
    walk,
)  # fmt: skip

_MOST_POINTS = 1 << 22  # that are tried at once
Ranges = dict[Node, range]


def holds(check: Check, sizes: Mapping[str, int]) -> bool:
    """A condition that depends on data may go either way."""
    wanted = _without_data(check.holds)
    guards = [part for guard in check.guards for part in _conjuncts(_without_data(guard))]
    # Most checks need only the guards on their own axes, and so far fewer points.
    near = [guard for guard in guards if guard.axes <= wanted.axes]
    for assumed in dict.fromkeys(map(every, (near, guards))):
        claim = call("or_", call("not", assumed), wanted)
        ranges = {each: range(size_of(each.args[0], sizes)) for each in claim.axes}
        if _is_always(claim, ranges, sizes):
            return True
    return False


def _conjuncts(condition: Node) -> list[Node]:
    is_both = condition.op == "and_"
    return [part for arg in condition.args for part in _conjuncts(arg)] if is_both else [condition]


def _without_data(condition: Node) -> Node:
    """Each comparison of data or of floats becomes an axis of two values."""

    def free(old: Node, new: Node) -> Node:
        is_comparison = old.op in ("lt", "le", "eq", "ne")
        if is_comparison and any(node.reads_data or node.kind == "float" for node in walk(new)):
            return call("eq", axis(old.digest, const(2)), ONE)
        return new

    return rewritten(condition, free)


def _is_always(claim: Node, ranges: Ranges, sizes: Mapping[str, int]) -> bool:
    """Intervals decide whole boxes. The points of a small box that they leave open are tried."""
    points = math.prod(map(len, ranges.values()))
    if not points or _interval(claim, ranges, sizes)[0]:
        return True
    if points <= _MOST_POINTS:
        return bool(_at_every_point(claim, ranges, sizes).all())
    longest = max(ranges, key=lambda each: len(ranges[each]))
    whole, half = ranges[longest], len(ranges[longest]) // 2
    parts = whole[:half], whole[half:]
    return all(_is_always(claim, ranges | {longest: part}, sizes) for part in parts)


def _interval(root: Node, ranges: Ranges, sizes: Mapping[str, int]) -> tuple[float, float]:
    found: dict[Node, tuple[float, float]] = {}
    for node in walk(root):
        if node.is_size or node.op == "const":
            found[node] = (size_of(node, sizes),) * 2
        elif node.op == "axis":
            found[node] = ranges[node][0], ranges[node][-1]
        else:
            found[node] = _step(node, [found[arg] for arg in node.args])
    return found[root]


def _step(node: Node, args: list[tuple[float, float]]) -> tuple[float, float]:
    (low, high), (least, most) = args[0], args[-1]
    if node.op == "not":
        return not high, not low
    if node.op in ("mod", "clamp") and least > 0:
        return 0, most - 1
    is_monotone = node.op in ("add", "sub", "mul", "lt", "le", "min", "max")
    is_monotone |= node.op in ("and_", "or_") and node.kind == "bool"
    is_monotone |= node.op == "floordiv" and least > 0
    if not (is_monotone and all(map(math.isfinite, (low, high, least, most)))):
        return (False, True) if node.kind == "bool" else (-math.inf, math.inf)
    function = ON_NUMBERS[node.op]
    corners = [function(a, b) for a in (low, high) for b in (least, most)]
    return min(corners), max(corners)


def _at_every_point(root: Node, ranges: Ranges, sizes: Mapping[str, int]) -> Any:
    import numpy as np  # not torch, whose tensors may be fake here

    functions: dict[str, Any] = OPERATIONS | {
        "min": np.minimum, "max": np.maximum, "not": np.logical_not, "select": np.where,
        "to_int": np.int64, "clamp": lambda index, extent: np.clip(index, 0, extent - 1),
    }  # fmt: skip
    grids = np.ix_(*(np.arange(each.start, each.stop) for each in ranges.values()))
    found: dict[Node, Any] = dict(zip(ranges, grids, strict=True))
    for node in walk(root):
        if node.op in ("const", "size"):
            found[node] = size_of(node, sizes)
        elif node.op != "axis":
            found[node] = functions[node.op](*map(found.__getitem__, node.args))
    return np.asarray(found[root])
