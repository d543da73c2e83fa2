"""A tile is some vectors along a row. Each node of a graph becomes a loop over its registers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.declared.nodes import TRUE, Node, identity, walk
from tuner.schedules.generic.access import SINGLES, Shuffled, Strided, Vectors
from tuner.schedules.generic.lowering.arithmetic import TYPES
from tuner.schedules.generic.lowering.machine import Lanes, Machine, PerVector, only_if


@dataclass(frozen=True)
class Tile:
    """`count` vectors of so many lanes, which have their `starts` on the axis `along`.

    Without that axis it is one value. `known` has what has been computed in the loops around.
    """

    machine: Machine
    known: dict[Node, Lanes] = field(default_factory=dict)
    along: Node | None = None
    starts: PerVector = lambda vector: T.int64(0)
    count: int = 1
    vectors: Vectors = SINGLES
    is_inside: Callable[[Expr], Expr | None] = lambda vector: None  # None stands for true

    @property
    def lanes(self) -> int:
        return self.vectors.lanes

    def given(self, node: Node, value: Expr) -> None:
        self.known[node] = lambda vector, lane: value

    def along_row(self, along: Node, starts: PerVector, count: int, vectors: Vectors) -> "Tile":
        kept = self.computed(lambda vector, _: starts(vector), "int", count, 1)
        return Tile(self.machine, {**self.known}, along, lambda v: kept(v, 0), count, vectors)

    def in_row(self, rows: Sequence[Node], row: Expr) -> None:
        """Give the axes the values that a row's number stands for."""
        for at, each in reversed([*enumerate(rows)]):
            extent = T.cast(self.machine.operands.size(each.args[0]), row.ty.dtype)
            index = T.truncmod(row, extent) if at else row
            self.known[each] = self.computed(lambda *_, i=index: T.cast(i, "int64"), "int", 1, 1)
            row = T.truncdiv(row, extent)

    @contextmanager
    def loops(self, axes: Sequence[Node]) -> Iterator["Tile"]:
        """Serial loops. What is computed inside them stays there."""
        inner = replace(self, known={**self.known})
        with ExitStack() as stack:
            for each in axes:
                extent = self.machine.operands.size(each.args[0])
                inner.given(each, stack.enter_context(T.serial(extent)))
            yield inner

    @contextmanager
    def each(self, count: int, lanes: int) -> Iterator[tuple[Expr, Expr]]:
        with ExitStack() as stack:
            vector = stack.enter_context(T.unroll(count)) if count > 1 else 0
            yield vector, stack.enter_context(self.machine.each_lane(lanes)) if lanes > 1 else 0

    def registers(self, fill: Lanes, kind: str, count: int, lanes: int) -> tirx.Buffer:
        """Truth values are held as integers."""
        dtype = "int32" if kind == "bool" else TYPES[kind]
        held = T.alloc_buffer((count, lanes), dtype, scope=self.machine.scope)
        with self.each(count, lanes) as at:
            T.buffer_store(held, T.cast(fill(*at), held.dtype), list(at))
        return held

    def computed(self, fill: Lanes, kind: str, count: int, lanes: int) -> Lanes:
        held = self.registers(fill, kind, count, lanes)

        def read(vector: Expr, lane: Expr) -> Expr:
            value = held[vector if count > 1 else 0, lane if lanes > 1 else 0]
            return tirx.NE(value, 0) if kind == "bool" else value

        return read

    def value(self, node: Node) -> Lanes:
        if node not in self.known:
            self.known[node] = self._lowered(node)
        return self.known[node]

    def accumulators(self, reduction: Node, count: int, lanes: int) -> tirx.Buffer:
        start = self.machine.node(identity(reduction.tag, reduction.kind))
        return self.registers(lambda *_: start, reduction.kind, count, lanes)

    def accumulate(self, totals: tirx.Buffer, reduction: Node, counts: Lanes | None = None) -> None:
        """Combine each lane's term into its total, except where it does not count."""
        term, combine = self.value(reduction.args[0]), self.machine.combining(reduction)
        with self.each(self.count, self.lanes) as at:
            place = [index if int(n) > 1 else 0 for index, n in zip(at, totals.shape, strict=True)]
            old = totals[tuple(place)]
            new = combine(old, term(*at))
            T.buffer_store(
                totals, new if counts is None else T.Select(counts(*at), new, old), place
            )

    def hoist(self, *roots: Node, rows: Sequence[Node]) -> None:
        """Compute now what is the same for the whole row, so that no vector repeats it."""
        for node in walk(*roots):
            if node.axes <= {*rows} and node.op != "axis":
                self.value(node)
            elif node.op == "div" and node.args[1].axes <= {*rows}:
                self._divider(node.args[1])

    def prepare(self, *roots: Node) -> None:
        """Make ready the divisions by sizes, which need wait for no data."""
        for node in walk(*roots):
            if node.op == "div" and _is_of_sizes(node.args[1]):
                self._divider(node.args[1])

    def one_vector(self, vector: Expr) -> "Tile":
        """One that is known to be inside the row."""
        known = {node: partial(_of_vector, value, vector) for node, value in self.known.items()}
        return Tile(
            self.machine, {**known}, self.along, lambda _: self.starts(vector), 1, self.vectors
        )

    def store(self, to: Node, body: Node, guard: Node = TRUE) -> None:
        """Store the lanes that the `guard` allows."""
        dtype = self.machine.operands.tensors[to.tag][0]
        body = body.args[0] if (body.op, body.tag) == ("round", dtype) else body  # a store rounds
        # If the rounded value is held anyway, the other need not be.
        value = self.known.get(Node("round", (body,), dtype, "float")) or self.value(body)
        allows = self.value(guard)
        is_vector = self._is_vector(to) and (guard is TRUE or self._is_uniform(guard))
        offsets: Callable[..., Expr] = (self._first if is_vector else self.value)(to.args[0])
        store = partial(self.machine.store_vector, to.tag)
        with (
            self.each(self.count, 1 if is_vector else self.lanes) as (vector, lane),
            ExitStack() as stack,
        ):
            if guard is not TRUE:
                stack.enter_context(only_if(allows(vector, lane)))
            if is_vector:
                store(offsets(vector), partial(value, vector), self.lanes)
            else:
                store(offsets(vector, lane), lambda _: value(vector, lane), 1)

    def _divider(self, divisor: Node) -> Callable[[Expr], Expr]:
        """It is kept among the values, with the dividend in a lane's place."""
        key = Node("divider", (divisor,), None, "float")
        if key not in self.known:
            divide = self.machine.divider(self.value(divisor)(0, 0))
            self.known[key] = lambda _, dividend: divide(dividend)
        return partial(self.known[key], 0)

    def _lowered(self, node: Node) -> Lanes:
        if node.op == "const" or node.op == "scalar" or node.is_size:
            number = (self.machine.node if node.op == "const" else self.machine.operands.size)(node)
            return lambda vector, lane: number
        if node is self.along:
            return lambda vector, lane: self.starts(vector) + T.cast(lane, "int64")
        if self.along and self.along not in node.axes:
            return Tile(self.machine, self.known).value(node)
        if self.along and node.kind == "bool" and self._is_uniform(node):
            return self._first_lanes.value(node)
        if node.op == "reduce":
            totals = self.accumulators(node, self.count, self.lanes)
            with self.loops(node.args[1:]) as inner:
                inner.accumulate(totals, node)
            return self.computed(lambda *at: totals[at], node.kind, self.count, self.lanes)
        if node.op == "load":
            return self._loaded(node)
        args = [self.value(arg) for arg in node.args]
        function: Callable[..., Expr] = partial(self.machine.node, node)
        if node.op == "div" and self.along not in node.args[1].axes:
            function = self.machine.quotient
            if self.along or _is_of_sizes(node.args[1]):
                function, args = self._divider(node.args[1]), args[:1]
        return self.computed(
            lambda *at: function(*(arg(*at) for arg in args)), node.kind, self.count, self.lanes
        )

    def _loaded(self, node: Node) -> Lanes:
        machine, name, shape = self.machine, node.tag, (self.count, self.lanes)
        if self._is_vector(node):
            bits = machine.load_vectors(name, self._first(node.args[0]), self)
        elif self.along and self.lanes > 1 and (own := self.vectors.strided(node, self.along)):
            bits = self._picked(name, own)
        elif self.along and self.lanes > 1 and (other := self.vectors.shuffled(node, self.along)):
            return self._shuffled(other)
        else:
            offsets = self.value(node.args[0])

            def bits(vector: Expr, lane: Expr) -> Expr:
                return machine.load(name, offsets(vector, lane), self.is_inside(vector))

        dtype = machine.operands.tensors[name][0]
        return self.computed(lambda *at: machine.decoded(bits(*at), dtype), node.kind, *shape)

    @property
    def _first_lanes(self) -> "Tile":
        """Each vector's first lane alone."""
        return self._beside(self.along, self.starts, 1)

    def _beside(self, along: Node | None, starts: PerVector, lanes: int) -> "Tile":
        """Other vectors for the same place, which share only what is the same along the row."""
        known = {node: value for node, value in self.known.items() if self.along not in node.axes}
        known = {node: value for node, value in known.items() if node.op != "vectors"}
        vectors = Vectors(lanes, self.vectors.aligned)
        return replace(self, known=known, along=along, starts=starts, vectors=vectors)

    def _is_uniform(self, condition: Node) -> bool:
        assert self.along
        return self.lanes > 1 and self.vectors.is_uniform(condition, self.along)

    def _shuffled(self, own: Shuffled) -> Lanes:
        tile, lanes = self, max(self.lanes // own.repeats, 1)
        if own.repeats > 1:
            tile = self._beside(own.along, lambda v: T.truncdiv(self.starts(v), own.repeats), lanes)
        value = tile.value(own.load)
        return lambda vector, lane: value(
            vector, (lane ^ own.flip if own.flip else lane) // own.repeats
        )

    def _picked(self, name: str, own: Strided) -> Lanes:
        """Loads that differ only in their phase share the vectors that they pick from."""
        key, start = Node("vectors", (own.start,), (name, own.step), "int"), self.value(own.start)
        if key not in self.known:
            self.known[key] = self.machine.load_spans(
                name,
                lambda v: start(0, 0) + own.step * self.starts(v),
                self,
                own.step,
            )
        return lambda vector, lane: self.known[key](vector, own.step * lane + own.phase)

    def _is_vector(self, access: Node) -> bool:
        return (
            self.along is not None
            and self.lanes > 1
            and self.vectors.needs(access, self.along) is not None
        )

    def _first(self, index: Node) -> PerVector:
        """The first lane's index, of one that rises from lane to lane."""
        if index is self.along:
            return self.starts
        if self.along not in index.axes:
            value = self.value(index)
            return lambda vector: value(0, 0)
        if index.op == "select":
            test, (a, b) = self._first_lanes.value(index.args[0]), map(self._first, index.args[1:])
            return lambda vector: T.Select(test(vector, 0), a(vector), b(vector))
        a, b = map(self._first, index.args)
        spare = self.lanes - 1 if index.op == "clamp" else 0  # the whole vector must lie inside
        return lambda vector: self.machine.apply(index.op, a(vector), b(vector) - spare)


def _is_of_sizes(node: Node) -> bool:
    return node.op == "to_float" and node.args[0].is_size


def _of_vector(value: Lanes, vector: Expr, _: Expr, lane: Expr) -> Expr:
    return value(vector, lane)
