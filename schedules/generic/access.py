"""Which loads and stores can be vectors, and what the sizes must be multiples of for that."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.ops.declared.nodes import (
    ONE,
    ZERO,
    Node,
    affine,
    axis,
    call,
    const,
    loads,
    substituted,
    walk,
)
from tuner.schedules.generic.kernels import Kernel, Pass

# Sizes that must be multiples of the lanes; None if none will do.
Multiples = frozenset[Node] | None
_STRIDES = (2, 3, 4)
_NOTHING = frozenset[Node]()


class Strided(NamedTuple):
    """The element at j is `start + step * j + phase`."""

    start: Node
    step: int
    phase: int
    needs: frozenset[Node]


class Shuffled(NamedTuple):
    """The element at j is that of `load` at `(j ^ flip) // repeats` on the axis `along`."""

    load: Node
    along: Node
    flip: int
    repeats: int
    needs: frozenset[Node]


@dataclass(frozen=True)
class Vectors:
    """Vectors of so many `lanes`, which on a GPU must be `aligned` to their own size."""

    lanes: int
    aligned: bool
    known: frozenset[Node] = _NOTHING  # to be multiples of the lanes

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
            return Strided(start, step, 0, _NOTHING)
        start, constant = _without_constant(start)
        start = call("add", start, const(constant - constant % step))
        needs = _all(self._starts(start, along), self._starts(along, along))
        return None if needs is None else Strided(start, step, constant % step, needs)

    def shuffled(self, load: Node, along: Node) -> Shuffled | None:
        """Whether its lanes swap or repeat those of one vector, as with `j ^ 1` or `j // 2`."""
        user, *others = (node for node in walk(load) if along in node.args)
        by, whole = user.args[-1].tag, self._starts(along, along)
        if others or user.args[-1].op != "const" or whole is None:
            return None
        if user.op == "xor" and 0 < by < self.lanes:
            plain = substituted(load, {user: along})
            needs = _all(whole, self.needs(plain, along))
            return None if needs is None else Shuffled(plain, along, by, 1, needs)
        if user.op != "floordiv" or by < 2 or (self.lanes % by and by % self.lanes):
            return None
        fewer = axis(f"{along.tag}/{by}", call("floordiv", along.args[0], const(by)))
        plain, lanes = substituted(load, {user: fewer}), self.lanes // by
        needs = Vectors(lanes, self.aligned).needs(plain, fewer) if lanes > 1 else _NOTHING
        if needs is None:
            return None
        return Shuffled(plain, fewer, 0, by, whole | {call("mul", n, const(by)) for n in needs})

    def is_uniform(self, condition: Node, along: Node) -> bool:
        """Whether it is known to be the same for all the lanes of a vector."""
        needs = self._uniform(condition, along)
        return needs is not None and needs <= self.known

    def multiples(self, kernel: Kernel) -> frozenset[Node]:
        """All that the kernel's vectors need."""
        found = [
            own.needs
            if (own := self.strided(access, along) or self.shuffled(access, along))
            else self.needs(access, along)
            for each in kernel.passes
            for along in each.axes[-1:]
            for access in loads(*each.nodes)
            if along in access.axes
        ]
        widths = [each.axes[-1].args[0] for each in kernel.passes if each.axes and self.aligned]
        return frozenset(widths).union(*filter(None, found))

    def _uniform(self, condition: Node, along: Node) -> Multiples:
        if along not in condition.axes:
            return _NOTHING
        if condition.kind == "bool" and condition.op in ("and_", "or_", "not"):
            return _all(*(self._uniform(arg, along) for arg in condition.args))
        if condition.op not in ("lt", "le") or condition.args[0].kind != "int":
            return None
        index, bound = condition.args[:: 1 if condition.op == "lt" else -1]
        starts = self._starts(index, along), self._starts(bound, along)
        return _all(self._steps(index, along), *starts) if bound.is_size else None

    def _steps(self, index: Node, along: Node) -> Multiples:
        """What makes an index rise by one from each lane to the next."""
        if index is along:
            return _NOTHING
        if index.op == "select":
            branches = (self._steps(arg, along) for arg in index.args[1:])
            return _all(self._uniform(index.args[0], along), *branches)
        varying = [arg for arg in index.args if along in arg.axes]
        if len(varying) != 1:
            return None
        if index.op == "add" or (index.op == "sub" and varying[0] is index.args[0]):
            return self._steps(varying[0], along)
        if index.op in ("mod", "clamp") and index.args[1].is_size and not index.reads_data:
            # An aligned vector neither wraps around in its middle, nor lies partly outside.
            return _all(self._steps(varying[0], along), self._starts(index, along))
        return None

    def _starts(self, index: Node, along: Node) -> Multiples:
        """What makes the first lane's index a multiple of the lanes."""
        if index is along:
            return self._starts(along.args[0], along)
        if index.op == "const":
            return None if index.tag % self.lanes else _NOTHING
        sides = [self._starts(arg, along) for arg in index.args if arg.kind == "int"]
        if index.op == "mul":
            usable = [side for side in sides[::-1] if side is not None]
            if index.is_size and _NOTHING not in usable:
                return frozenset([index])
            return min(usable, key=len, default=None)
        if index.is_size:
            return frozenset([index])
        is_kept = index.op in ("add", "sub", "mod", "select")
        return _all(*sides) if is_kept or (index.op == "clamp" and along in index.axes) else None


SINGLES = Vectors(1, False)


@dataclass(frozen=True)
class Peeled(Vectors):
    """For rows of any width. Vectors start where the offset `lead` is aligned.

    So an access at that offset is a vector, and any other goes lane by lane.
    """

    lead: Node | None = None
    unaligned: tuple[str, ...] = ()  # tensors that may start anywhere, and so give no lead

    def needs(self, access: Node, along: Node) -> Multiples:
        return _NOTHING if access.args[0] is self.lead else None

    def strided(self, load: Node, along: Node) -> None:
        return None

    def shuffled(self, load: Node, along: Node) -> None:
        return None

    def is_uniform(self, condition: Node, along: Node) -> bool:
        return False


def lead_of(passes: Sequence[Pass], unaligned: Sequence[str]) -> Node | None:
    """The offset for `Peeled` vectors: that of the most accesses, with stores counting most."""
    along, votes = passes[0].axes[-1], Counter[Node]()
    stores = [to for each in passes for to, _ in each.stores]
    accesses = loads(*(node for each in passes for node in each.nodes))
    barred = {access.args[0] for access in accesses if access.tag in unaligned}
    for access in (access for access in accesses if along in access.axes):
        line = affine(access.args[0], along)
        if line and line[0] is ONE and not (access.args[0].reads_data or access.args[0] in barred):
            votes[access.args[0]] += len(access.axes) * (1 + 3 * (access in stores))
    return max(votes, key=votes.__getitem__, default=None)


def _all(*parts: Multiples) -> Multiples:
    return None if None in parts else _NOTHING.union(*filter(None, parts))


def _without_constant(index: Node) -> tuple[Node, int]:
    """An index as the sum of a constant and the rest."""
    if index.op == "const":
        return ZERO, index.tag
    if index.op != "add":
        return index, 0
    (a, first), (b, second) = map(_without_constant, index.args)
    return call("add", a, b), first + second
