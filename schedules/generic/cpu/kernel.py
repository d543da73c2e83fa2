"""An operator's loops on a CPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.declared.nodes import ONE, Node, affine, call, loads, product, substituted
from tuner.schedules.common import polynomials
from tuner.schedules.cpu.simd.prefetch import hint
from tuner.schedules.device import Device, vector_lanes
from tuner.schedules.generic.access import SINGLES, Vectors
from tuner.schedules.generic.cpu.config import CHUNK, Layout, LoopsConfig
from tuner.schedules.generic.cpu.reuse import (
    needed_only_if,
    up_to_edge,
    with_kept_rows,
    without_edges,
)
from tuner.schedules.generic.kernels import Kernel, Pass
from tuner.schedules.generic.lowering.arithmetic import unsigned
from tuner.schedules.generic.lowering.machine import (
    Lanes,
    Machine,
    PerVector,
    Vectored,
    either,
    only_if,
)
from tuner.schedules.generic.lowering.operands import Operands
from tuner.schedules.generic.lowering.tile import Tile


class _Cpu(Machine):
    aligns_vectors, scope = False, "global"  # TVM would put a local array on the heap

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        self._views = {
            name: (
                T.decl_buffer((T.int64(2**62),), unsigned(dtype), buffer.data, align=1),
                start // DTYPES[dtype].itemsize,
            )
            for name, (dtype, buffer, start) in operands.tensors.items()
        }

    def add_row(self, name: str, width: Expr) -> None:
        """Allocate a tensor of fp32 for the task that is being traced."""
        row = T.alloc_buffer((width,), unsigned("fp32"))
        self.operands.tensors[name], self._views[name] = (
            ("fp32", row, T.int64(0)),
            (row, T.int64(0)),
        )

    def combining(self, reduction: Node) -> Callable[[Expr, Expr], Expr]:
        """Magnitudes, NaN's too, are ordered as their bits are, which need no test for NaN."""
        if (reduction.tag, reduction.kind, reduction.args[0].op) != ("max", "float", "abs"):
            return super().combining(reduction)
        return lambda *both: T.reinterpret(
            "float32", T.max(*(T.reinterpret("int32", value) for value in both))
        )

    def extreme(self, op: str, a: Expr, b: Expr) -> Expr:
        """Beside a number other than zero, one comparison keeps a NaN, and is one instruction."""
        if not isinstance(b, tirx.FloatImm) or not abs(b.value) > 0:
            return super().extreme(op, a, b)
        return T.Select(a < b if op == "max" else b < a, b, a)

    def each_lane(self, lanes: int) -> AbstractContextManager[Expr]:
        loop: AbstractContextManager[Expr] = T.vectorized(lanes)
        return loop

    def load(self, name: str, offset: Expr, is_inside: Expr | None = None) -> Expr:
        view, start = self._views[name]
        return view[start + offset]

    def load_vectors(self, name: str, offsets: PerVector, tile: Vectored) -> Lanes:
        return lambda vector, lane: self.load(name, offsets(vector) + T.cast(lane, "int64"))

    def load_spans(self, name: str, offsets: PerVector, tile: Vectored, step: int) -> Lanes:
        """The last vector overlaps the one before, since the tensor may end with the last lane."""
        count, lanes = tile.count, tile.lanes
        view, length = self._views[name][0], step * (lanes - 1) + 1
        spans = T.alloc_buffer((count, step * lanes), view.dtype, scope=self.scope)
        for first in (min(at * lanes, length - lanes) for at in range(step)):
            with T.unroll(count) as vector, self.each_lane(lanes) as lane:
                bits = self.load(name, offsets(vector) + first + T.cast(lane, "int64"))
                T.buffer_store(spans, bits, [vector, first + lane])
        return lambda vector, at: spans[vector, at]

    def store_vector(self, name: str, offset: Expr, values: PerVector, lanes: int) -> None:
        view, start = self._views[name]
        with self.each_lane(lanes) as lane:
            bits = self.encoded(values(lane), self.operands.tensors[name][0])
            T.buffer_store(view, bits, [start + offset + T.cast(lane, "int64")])


def trace(config: LoopsConfig, workload: Workload, device: Device, template: Any) -> tirx.PrimFunc:
    graph, layout = template.operator.graph(workload), config.layout
    fusion = template.fusion(workload, layout.splits)

    def lower() -> None:
        machine = _Cpu(Operands(graph, fusion))
        for kernel in fusion.kernels:
            _tasks(machine, layout, kernel, vector_lanes(device))

    @T.prim_func
    def main() -> None:
        T.func_attr({"tirx.noalias": True})
        lower()

    return polynomials.expanded(main)


def _tasks(machine: _Cpu, layout: Layout, kernel: Kernel, lanes: int) -> None:
    """A task is a row, or a chunk of a map's row."""
    size, chunks = machine.operands.size, T.int64(1)
    rows = size(product(each.args[0] for each in kernel.rows))
    if kernel.is_map and kernel.passes[0].axes:
        chunks = T.truncdiv(size(kernel.passes[0].axes[0].args[0]) - 1, CHUNK) + 1
    with (T.parallel if layout.parallel else T.serial)(rows * chunks) as task:
        row = Tile(machine)
        row.in_row(kernel.rows, T.truncdiv(task, chunks))
        size_in_row = partial(_size_in, row)

        def run(own: Kernel) -> None:
            """With vectors, and again without for the sizes that do not suit them."""
            vectors, test = machine.suited([own], lanes, size_in_row)
            both = (_Task(machine, layout, own, each, row) for each in (vectors, SINGLES))
            either(test, *(partial(each.lower, T.truncmod(task, chunks)) for each in both))

        def run_first(forms: Sequence[tuple[Node, Kernel]]) -> None:
            """The first of the kernel's simpler forms that holds for the row."""
            if not forms:
                return run(kernel)
            (test, own), *others = forms
            return either(row.value(test)(0, 0), partial(run, own), partial(run_first, others))

        forms = [*filter(None, [inner := without_edges(kernel), inner and up_to_edge(kernel)])]
        for _, own in forms:  # an extent is computed here, since each branch needs it
            for each in own.passes:
                size_in_row(each.axes[-1].args[0] if each.axes else ONE)
        run_first(forms)


def _size_in(row: Tile, node: Node) -> Expr:
    """A short last group's extent depends on the row."""
    return row.value(node)(0, 0) if node.axes else row.machine.operands.size(node)


class _Task:
    def __init__(
        self, machine: _Cpu, layout: Layout, kernel: Kernel, vectors: Vectors, row: Tile
    ) -> None:
        self._machine, self._layout, self._vectors = machine, layout, vectors
        self._kernel, self._kept = with_kept_rows(kernel)
        self._row = Tile(machine, {**row.known})
        self._size = partial(_size_in, self._row)

    def lower(self, chunk: Expr) -> None:
        for load in self._kept:
            self._machine.add_row(load.tag, self._size(load.args[0].args[0]))
        for each in self._kernel.passes:
            if each.totals:
                self._reduce(each)
            elif not each.axes:
                for to, value in each.stores:
                    self._row.store(to, value)
            else:
                first, end = T.int64(0), self._size(each.axes[-1].args[0])
                if self._kernel.is_map:
                    first, end = chunk * CHUNK, T.min(chunk * CHUNK + CHUNK, end)
                self._sweep(each, first, end)

    def _reduce(self, each: Pass) -> None:
        """A total that the row may not need gets a sweep of its own, if it turns out to."""
        row, bounds = self._row, (T.int64(0), self._size(each.axes[-1].args[0]))
        tests = {pair: needed_only_if(self._kernel, each, pair[0]) for pair in each.totals}
        certain = tuple(pair for pair, test in tests.items() if test is None)
        totals = self._sweep(replace(each, totals=certain), *bounds)
        for (name, _), total in zip(certain, totals, strict=True):
            row.given(name, total)
        for pair, test in tests.items():
            if test is not None:
                held = row.accumulators(pair[1], 1, 1)
                with only_if(row.value(test)(0, 0)):
                    T.buffer_store(held, *self._sweep(Pass(each.axes, (pair,)), *bounds), [0, 0])
                row.given(pair[0], held[0, 0])

    def _sweep(self, each: Pass, first: Expr, end: Expr) -> list[Expr]:
        """Whole tiles come first, and then single vectors. The last may overlap the one before."""
        row, along, count, lanes = (
            self._row,
            each.axes[-1],
            self._layout.vectors,
            self._vectors.lanes,
        )
        totals = [row.accumulators(reduction, count, lanes) for _, reduction in each.totals]
        span, last = count * lanes, self._size(along.args[0]) - lanes

        def work(tile: Tile, counts: Lanes | None) -> None:
            for held, (_, reduction) in zip(totals, each.totals, strict=True):
                tile.accumulate(held, reduction, counts)
            for to, value in each.stores:
                tile.store(to, value, each.guard)

        with row.loops(each.axes[:-1]) as line:
            tiles = T.truncdiv(end - first, span)
            with T.serial(tiles) as step:
                starts = lambda v: first + step * span + T.cast(v, "int64") * lanes  # noqa: E731
                if self._layout.prefetch and not each.totals:
                    self._fetch_next_row(line, along, starts(0), span)
                work(line.along_row(along, starts, count, self._vectors), None)
            rest = first + tiles * span
            with T.serial(T.truncdiv(end - rest + lanes - 1, lanes), unroll=False) as step:
                start = rest + step * lanes
                repeated = T.cast(T.max(start - last, T.int64(0)), "int32")
                tile = line.along_row(along, lambda _: T.min(start, last), 1, self._vectors)
                work(tile, lambda _, lane: repeated <= lane)
        pairs = zip(totals, each.totals, strict=True)
        return [_folded(row, held, reduction) for held, (_, reduction) in pairs]

    def _fetch_next_row(self, line: Tile, along: Node, column: Expr, span: int) -> None:
        """Only a row's first pass reads memory and only its last writes it, so each would
        otherwise leave the bus idle in one direction. A prefetch past the end is harmless.
        """
        rows, operands = self._kernel.rows, self._machine.operands
        line = replace(line, known={**line.known})  # what this loop computes must stay inside it
        for load in loads(*self._kernel.passes[0].nodes) if rows else ():
            found = affine(load.args[0], along) if load.tag in operands.tensors else None
            if found and found[0] is ONE and rows[-1] in load.axes and not found[1].reads_data:
                start = line.value(substituted(found[1], {rows[-1]: call("add", rows[-1], ONE)}))
                for at in range(0, span, 64 // DTYPES[operands.tensors[load.tag][0]].itemsize):
                    T.evaluate(hint(self._machine.load(load.tag, start(0, 0) + column + at), 2))


def _folded(row: Tile, totals: tirx.Buffer, reduction: Node) -> Expr:
    """Combine the vectors, and then halves of the lanes until one is left."""
    (count, lanes), combine = map(int, totals.shape), row.machine.combining(reduction)

    def halved(source: tirx.Buffer, vectors: int, width: int) -> tirx.Buffer:
        down, across = (vectors, 0) if vectors < int(source.shape[0]) else (0, width)
        return row.registers(
            lambda v, i: combine(source[v, i], source[v + down, i + across]),
            "float", vectors, width,
        )  # fmt: skip

    while count * lanes > 1:
        count, lanes = (count // 2, lanes) if count > 1 else (1, lanes // 2)
        totals = halved(totals, count, lanes)
    return totals[0, 0]
