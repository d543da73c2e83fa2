"""Which loads and stores can be vectors, and what the sizes must be multiples of for that."""

from dataclasses import dataclass
from typing import NamedTuple

from tuner.ops.declared.nodes import ZERO, Node, affine, call, const, loads
from tuner.schedules.generic.fusion import Kernel

# Sizes that must be multiples of the lanes; None if none will do.
Multiples = frozenset[Node] | None
_STRIDES = (2, 3, 4)


class Strided(NamedTuple):
    """The element at j is `start + step * j + phase`."""

    start: Node
    step: int
    phase: int
    needs: frozenset[Node]


@dataclass(frozen=True)
class Vectors:
    """Vectors of so many `lanes`, which on a GPU must be `aligned` to their own size."""

    lanes: int
    aligned: bool

    def needs(self, access: Node, along: Node) -> Multiples:
        """What makes the lanes of a load or a store lie side by side."""
        (offset,) = access.args
        return _all(self._steps(offset, along), *[self._starts(offset, along)] * self.aligned)

    def strided(self, load: Node, along: Node) -> Strided | None:
        """Whether its lanes are a few elements apart, so that they can be picked from vectors."""
        line = affine(load.args[0], along)
        if not line or line[0].op != "const" or line[0].tag not in _STRIDES:
            return None
        step, start = line[0].tag, line[1]
        if not self.aligned:
            return Strided(start, step, 0, frozenset())
        start, constant = _without_constant(start)
        start = call("add", start, const(constant - constant % step))
        needs = _all(self._starts(start, along), self._starts(along, along))
        return None if needs is None else Strided(start, step, constant % step, needs)

    def multiples(self, kernel: Kernel) -> frozenset[Node]:
        """All that the kernel's vectors need."""
        found = [
            own.needs
            if (own := self.strided(access, each.axes[-1]))
            else self.needs(access, each.axes[-1])
            for each in kernel.passes
            for access in loads(*each.nodes)
            if each.axes and each.axes[-1] in access.axes
        ]
        widths = [each.axes[-1].args[0] for each in kernel.passes if each.axes and self.aligned]
        return frozenset(widths).union(*filter(None, found))

    def _steps(self, index: Node, along: Node) -> Multiples:
        """What makes an index rise by one from each lane to the next."""
        if index is along:
            return frozenset()
        varying = [arg for arg in index.args if along in arg.axes]
        if len(varying) != 1:
            return None
        if index.op == "add" or (index.op == "sub" and varying[0] is index.args[0]):
            return self._steps(varying[0], along)
        if index.op in ("mod", "clamp") and index.args[1].is_size:
            # An aligned vector neither wraps around in its middle, nor lies partly outside.
            is_static = not index.args[0].reads_data
            return (
                _all(self._steps(varying[0], along), self._starts(index, along))
                if is_static
                else None
            )
        return None

    def _starts(self, index: Node, along: Node) -> Multiples:
        """What makes the first lane's index a multiple of the lanes."""
        if index is along:
            return self._starts(along.args[0], along)
        if index.op == "const":
            return None if index.tag % self.lanes else frozenset()
        sides = [self._starts(arg, along) for arg in index.args if arg.kind == "int"]
        if index.op == "mul":
            usable = [side for side in sides[::-1] if side is not None]
            if index.is_size and frozenset() not in usable:
                return frozenset([index])
            return min(usable, key=len, default=None)
        if index.is_size:
            return frozenset([index])
        is_kept = index.op in ("add", "sub", "mod") or (index.op == "clamp" and along in index.axes)
        return _all(*sides) if is_kept else None


def _all(*parts: Multiples) -> Multiples:
    return None if None in parts else frozenset[Node]().union(*filter(None, parts))


def _without_constant(index: Node) -> tuple[Node, int]:
    """An index as the sum of a constant and the rest."""
    if index.op == "const":
        return ZERO, index.tag
    if index.op != "add":
        return index, 0
    (a, first), (b, second) = map(_without_constant, index.args)
    return call("add", a, b), first + second
