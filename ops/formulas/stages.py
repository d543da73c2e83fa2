"""From a formula to the stages of a declaration."""

from collections.abc import Mapping

from tuner.ops.declared.graph import Stage
from tuner.ops.declared.nodes import ZERO, Node, axes_of, axis, call, const, substituted, walk
from tuner.ops.formulas.language import REDUCTIONS, written

COLUMN = Node("size", (), "column", "int")  # stands for the last index, in an operand's element
_MOST_NODES = 2000  # each `cat` may double a term


class Rows:
    """Stages over rows of this `shape`. Each operand has a width, or None, and an element."""

    def __init__(
        self, shape: tuple[Node, ...], operands: Mapping[str, tuple[Node | None, Node]]
    ) -> None:
        self._shape, self._operands = shape, operands
        self._terms: dict[Node, tuple[Node | None, Node]] = {}
        self.stages: list[Stage] = []

    def result(self, name: str, formula: Node, width: Node, to: tuple[Node, ...] = ()) -> Stage:
        """Add a result. `to` is where an element is stored, if that is not at its own indices."""
        for each in walk(formula):
            if each not in self._terms:
                self._terms[each] = self._lowered(each, name)
                if len(walk(self._terms[each][1])) > _MOST_NODES:
                    raise ValueError(f"the formula comes to over {_MOST_NODES} operations")
        found, element = self._terms[formula]
        if found is not width:
            raise ValueError(f"{name} must have a width of {width}, but has {found or 1}")
        shape = *self._shape, width
        self.stages.append(Stage(name, shape, _at(element, axes_of(shape)[-1]), to))
        return self.stages[-1]

    def _lowered(self, each: Node, result: str) -> tuple[Node | None, Node]:
        if each.op == "const":
            return None, each
        if each.op == "operand":
            if each.tag not in self._operands:
                raise ValueError(f"{result} may read {', '.join(self._operands)}, not {each.tag}")
            return self._operands[each.tag]
        widths, values = zip(*map(self._terms.__getitem__, each.args), strict=True)
        if each.op in REDUCTIONS and widths[0]:
            return None, self._total(each.op, values[0], widths[0], result)
        counts = [own.tag if own and own.op == "const" else 0 for own in widths]
        if each.op == "slice" and 0 <= each.tag[0] < each.tag[1] <= counts[0]:
            first, end = each.tag
            return const(end - first), _at(values[0], call("add", COLUMN, const(first)))
        if each.op == "cat" and all(counts):
            places = COLUMN, call("sub", COLUMN, widths[0])
            sides = (_at(values[at], call("clamp", places[at], widths[at])) for at in range(2))
            return const(sum(counts)), call("select", call("lt", COLUMN, widths[0]), *sides)
        if each.op in (*REDUCTIONS, "slice", "cat") or len({*widths} - {None}) > 1:
            given = " and ".join(str(own or 1) for own in widths)
            raise ValueError(f"{written([each])} cannot be taken of widths {given}")
        value = call("mul", *values, const(-1.0)) if each.op == "neg" else call(each.op, *values)
        return widths[0] or widths[-1], value

    def _total(self, op: str, element: Node, width: Node, result: str) -> Node:
        along = axis("r", width)
        if along is ZERO:
            return _at(element, ZERO)
        body = Node(
            "reduce", (_at(element, along), along), "max" if op == "amax" else "add", "float"
        )
        self.stages.append(Stage(f"{result}.{len(self.stages)}", self._shape, body))
        total = self.stages[-1].load()
        return call("div", total, call("to_float", width)) if op == "mean" else total


def _at(element: Node, column: Node) -> Node:
    return substituted(element, {COLUMN: column})
