"""Expressions that were read from TensorIR. They need no TVM, so they travel to any process.

A value is a float, an int or a bool, whatever its declared width. Equal expressions are the same
object, so common subexpressions are shared without a search for them.
"""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, reduce
from typing import Any
from weakref import WeakValueDictionary

# What Python, NumPy, torch and TIR all spell alike.
OPERATIONS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for names in ("add sub mul floordiv mod lt le eq ne", "and_ or_ xor lshift rshift")
    for name in names.split()
}
ON_NUMBERS: dict[str, Any] = OPERATIONS | {
    "min": min,
    "max": max,
    "not": operator.not_,
    "select": lambda condition, a, b: a if condition else b,
    "to_int": int,
    "clamp": lambda index, extent: max(min(index, extent - 1), 0),
}
_KINDS = {"to_float": "float", "to_int": "int", "to_int32": "int"}
_KINDS |= dict.fromkeys(("lt", "le", "eq", "ne"), "bool")
_UNITS = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "and_": True, "or_": False}
_NODES: WeakValueDictionary[str, Node] = WeakValueDictionary()


class Node:
    """`op` is a function of the `args`, or one of these:

    - `const`, `size` or `scalar`, with its value or its name as the `tag`;
    - `axis`, which runs from zero up to its one argument;
    - `load`, of the tensor that the `tag` names, at the `args`;
    - `reduce`, of its first argument over the others, with the function that the `tag` names;
    - `clamp`, which brings an index inside an extent;
    - `inside`, which is an index that must be inside an extent, or else a GPU's kernel traps;
    - `round`, to the nearest value of the type that the `tag` names.
    """

    op: str
    args: tuple[Node, ...]
    tag: Any
    kind: str
    digest: str

    def __new__(cls, op: str, args: tuple[Node, ...], tag: Any, kind: str) -> Node:
        text = repr((op, [arg.digest for arg in args], tag, kind))
        digest = hashlib.sha256(text.encode()).hexdigest()[:32]
        made = super().__new__(cls)
        made.op, made.args, made.tag, made.kind, made.digest = op, args, tag, kind, digest
        return _NODES.setdefault(digest, made)

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, (self.op, self.args, self.tag, self.kind)

    @cached_property
    def axes(self) -> frozenset[Node]:
        """The axes that its value varies along."""
        if self.op == "axis":
            return frozenset([self])
        if self.op == "reduce":
            return self.args[0].axes - set(self.args[1:])
        return frozenset().union(*(arg.axes for arg in self.args))

    @cached_property
    def reads_data(self) -> bool:
        return self.op in ("load", "scalar") or any(arg.reads_data for arg in self.args)

    @property
    def is_size(self) -> bool:
        """Whether it is an integer that follows from the sizes alone."""
        return self.kind == "int" and not (self.axes or self.reads_data)

    def __repr__(self) -> str:
        if self.op in ("const", "size", "scalar", "axis"):
            return str(self.tag)
        signs = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}
        if self.op not in signs:
            return f"{self.tag or self.op}({', '.join(map(repr, self.args))})"
        sides = (f"({arg})" if arg.op in signs else repr(arg) for arg in self.args)
        return f" {signs[self.op]} ".join(sides)


def const(value: bool | int | float) -> Node:
    return Node("const", (), value, type(value).__name__)


ZERO, ONE, TRUE, FALSE = const(0), const(1), const(True), const(False)


def axis(name: str, extent: Node) -> Node:
    return ZERO if extent is ONE else Node("axis", (extent,), name, "int")


def axes_of(shape: Iterable[Node], prefix: str = "i") -> tuple[Node, ...]:
    """An index for each dimension. Shapes that differ by dimensions of one share their axes."""
    found: list[Node] = []
    for extent in shape:
        found.append(axis(f"{prefix}{len(found) - found.count(ZERO)}", extent))
    return tuple(found)


def call(op: str, *args: Node) -> Node:
    """Apply a function, folding integer constants and identities."""
    first, last = args[0], args[-1]
    if op == "select" and (first.op == "const" or args[1] is last):
        return last if first is FALSE else args[1]
    if op in ON_NUMBERS and all(arg.op == "const" and arg.kind != "float" for arg in args):
        return const(ON_NUMBERS[op](*(arg.tag for arg in args)))
    if op in _UNITS and (first.kind == "bool") == isinstance(_UNITS[op], bool):
        if last.op == "const" and last.tag == _UNITS[op]:
            return first
        if first.op == "const" and first.tag == _UNITS[op] and op not in ("sub", "floordiv"):
            return last
    if (op == "mul" and ZERO in args) or (op == "sub" and first is last and first.kind == "int"):
        return ZERO
    if op == "clamp" and first.op in ("axis", "clamp") and first.args[-1] is last:
        return first
    if op in ("eq", "le") and first is last and first.kind == "float":  # TVM would say true
        return call("not", call("ne", first, last))
    if (
        op == "div"
        and last.op == "const"
        and math.frexp(last.tag)[0] == 0.5
        and 1 < last.tag < 1e30
    ):
        return call("mul", first, const(1 / last.tag))
    if op == "to_float" and first.op == "const":
        return const(float(first.tag))
    return Node(op, args, None, _KINDS.get(op, last.kind))


def product(sizes: Iterable[Node]) -> Node:
    return reduce(lambda a, b: call("mul", a, b), sizes, ONE)


def every(conditions: Iterable[Node]) -> Node:
    return reduce(lambda a, b: call("and_", a, b), conditions, TRUE)


def identity(combine: str, kind: str) -> Node:
    """What a reduction over no values gives."""
    most = math.inf if kind == "float" else 2**63 - 1
    value = {"add": 0, "mul": 1, "max": -most, "min": most}[combine]
    return const(float(value) if kind == "float" else int(value))


def walk(*roots: Node) -> list[Node]:
    """Every distinct node, each after its arguments."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found:
            for arg in node.args:
                visit(arg)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


def loads(*roots: Node) -> list[Node]:
    return [node for node in walk(*roots) if node.op == "load"]


def rewritten(root: Node, rule: Callable[[Node, Node], Node]) -> Node:
    """Rebuild from the leaves up. The rule is given each node, and that node's rebuilt form."""
    new: dict[Node, Node] = {}
    for node in walk(root):
        args, same = tuple(map(new.__getitem__, node.args)), node
        if args != node.args:
            is_call = node.tag is None
            same = call(node.op, *args) if is_call else Node(node.op, args, node.tag, node.kind)
        new[node] = rule(node, same)
    return new[root]


def substituted(root: Node, values: Mapping[Node, Node]) -> Node:
    """Replace some nodes, all at once. The index of a dimension of one stays zero."""
    return rewritten(root, lambda old, new: new if old is ZERO else values.get(old, new))


def affine(node: Node, x: Node) -> tuple[Node, Node] | None:
    """The a and b that make it `a * x + b`, if there are any."""
    if x not in walk(node):
        return ZERO, node
    if node is x:
        return ONE, ZERO
    sides = [affine(arg, x) for arg in node.args] if node.op in ("add", "sub", "mul") else [None]
    if not (sides[0] and sides[1]):
        return None
    (a, b), (c, d) = sides[0], sides[1]
    if node.op != "mul":
        return call(node.op, a, c), call(node.op, b, d)
    slope = call("add", call("mul", a, d), call("mul", c, b))
    return (slope, call("mul", b, d)) if ZERO in (a, c) else None


def size_of(node: Node, sizes: Mapping[str, Any]) -> Any:
    """The value of an expression of the sizes, which may be torch's symbolic ones."""
    if node.op in ("const", "size"):
        return node.tag if node.op == "const" else sizes[node.tag]
    return ON_NUMBERS[node.op](*(size_of(arg, sizes) for arg in node.args))


def points(axes: Iterable[Node], sizes: Mapping[str, int]) -> int:
    return math.prod(size_of(each.args[0], sizes) for each in axes)
