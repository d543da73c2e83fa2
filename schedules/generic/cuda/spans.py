"""How some threads share one row: its aligned vectors, and any single elements at its ends."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.declared.nodes import ZERO, Node, loads, substituted
from tuner.schedules.generic.access import SINGLES, Peeled, Vectors, lead_of
from tuner.schedules.generic.kernels import Pass
from tuner.schedules.generic.lowering.machine import only_if
from tuner.schedules.generic.lowering.tile import Tile


def fetch(tile: Tile, wanted: Sequence[Node]) -> None:
    """Start some loads now, so that all are in flight together."""
    for load in wanted:
        tile.value(load)


def store(tile: Tile, each: Pass, rows: Sequence[Node], has_row: Expr = True) -> None:
    """Compute and store one vector after another, so that few registers are needed."""
    if not each.stores:
        return
    tile.hoist(*(value for _, value in each.stores), rows=rows)
    with T.unroll(tile.count) as vector, only_if(tirx.all(tile.is_inside(vector), has_row)):
        one = tile.one_vector(vector)
        for to, value in each.stores:
            one.store(to, value, each.guard)


def plain_loads(each: Pass, rows: Sequence[Node], totals: Sequence[Node] = ()) -> list[Node]:
    """Those of a pass that need no loop of their own, and none of these totals."""
    found = loads(*(value for _, value in each.totals + each.stores))
    return [
        load
        for load in found
        if load.axes <= {*rows, *each.axes} and not {*totals} & {*loads(load)}
    ]


class Span:
    """The row that these passes run along. Its vectors lie from `start` up to `end`."""

    def __init__(self, line: Tile, passes: Sequence[Pass], vectors: Vectors) -> None:
        machine, lanes = line.machine, vectors.lanes
        self._line, self._along, self._vectors = line, passes[0].axes[-1], vectors
        self._width = machine.operands.size(self._along.args[0])
        self.start, self.end, self.is_ragged = T.int64(0), self._width, isinstance(vectors, Peeled)
        if isinstance(vectors, Peeled):
            lead = lead_of(passes, vectors.unaligned)
            self._vectors = replace(vectors, lead=lead)
            first = line.value(substituted(lead or ZERO, {self._along: ZERO}))(0, 0)
            self.start = machine.kept(T.min((lanes - first % lanes) % lanes, self._width))
            self.end = machine.kept(self._width - (self._width - self.start) % lanes)

    @property
    def most_singles(self) -> int:
        return 2 * (self._vectors.lanes - 1) * self.is_ragged

    @property
    def singles(self) -> Expr:
        return self.start + self._width - self.end

    def vectors(self, first: Expr, apart: Expr, count: int) -> Tile:
        """Those numbered `first`, `first + apart` and so on."""
        lanes, kind = self._vectors.lanes, first.ty.dtype
        start, end = T.cast(self.start, kind) + first * lanes, T.cast(self.end, kind)

        def column(vector: Expr) -> Expr:
            return T.cast(start, "int64") + T.cast(vector, "int64") * apart * lanes

        def is_inside(vector: Expr) -> Expr:
            return start + T.cast(vector, kind) * apart * lanes < end

        tile = self._line.along_row(self._along, column, count, self._vectors)
        return replace(tile, is_inside=is_inside)

    def single(self, first: Expr, apart: Expr, count: int) -> Tile:
        """Likewise for the elements before and after the vectors."""

        def column(at: Expr) -> Expr:
            number = first + T.cast(at, "int64") * apart
            return T.Select(number < self.start, number, number - self.start + self.end)

        tile = self._line.along_row(self._along, column, count, SINGLES)
        return replace(tile, is_inside=lambda at: column(at) < self._width)

    def streamed(self, member: Expr, members: int, count: int) -> Iterator[Tile]:
        """Loop over all of a member's tiles. The first vector of each is inside."""
        left = T.truncdiv(self.end - self.start, self._vectors.lanes) - member
        steps = T.cast(T.truncdiv(left + members * count - 1, members * count), "int32")
        with T.serial(steps, unroll=False) as step:
            yield self.vectors(member + T.cast(step, "int64") * members * count, members, count)
        yield from self.each_single(member, members)

    def each_single(self, member: Expr, members: Expr) -> Iterator[Tile]:
        if self.is_ragged:
            apart, first = (T.cast(T.min(n, self.most_singles), "int32") for n in (members, member))
            with T.serial(first, T.cast(self.singles, "int32"), step=apart, unroll=False) as at:
                yield self.single(T.cast(at, "int64"), 0, 1)
