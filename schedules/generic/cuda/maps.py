"""Maps on a GPU: a thread loads all its vectors, and then computes and stores each."""

from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.declared.nodes import product
from tuner.schedules.cuda.ptx import pdl
from tuner.schedules.generic.access import Vectors
from tuner.schedules.generic.cuda.config import Layout
from tuner.schedules.generic.cuda.machine import Gpu
from tuner.schedules.generic.cuda.spans import Span, fetch, plain_loads, store
from tuner.schedules.generic.kernels import Kernel
from tuner.schedules.generic.lowering.machine import only_if
from tuner.schedules.generic.lowering.tile import Tile


def launch_maps(machine: Gpu, layout: Layout, kernels: Sequence[Kernel], vectors: Vectors) -> None:
    """One launch, in which each map has a range of the blocks."""
    maps, starts = [_Map(machine, layout, kernel, vectors) for kernel in kernels], [T.int64(0)]
    for each in maps:
        starts.append(starts[-1] + T.truncdiv(each.threads - 1, layout.threads) + 1)
    with T.attr({"tirx.device_entry": True}):
        block = T.cast(T.cta_id([T.cast(starts[-1], "int32")]), "int64")
        thread = T.cast(T.thread_id([layout.threads]), "int64")
        for each, start in zip(maps, starts, strict=False):
            number = (block - start) * layout.threads + thread
            with only_if(tirx.all(block >= start, number < each.threads)):
                each.run(block - start, thread)


class _Map:
    """Each row gets as many threads as its width needs, so narrow rows waste none."""

    def __init__(self, machine: Gpu, layout: Layout, kernel: Kernel, vectors: Vectors) -> None:
        self._machine, self._layout, self._rows, self._vectors = (
            machine,
            layout,
            kernel.rows,
            vectors,
        )
        (self._pass,), size = kernel.passes, machine.operands.size
        width = size(product(each.args[0] for each in self._pass.axes))
        unit = 1 if self._rows else layout.threads  # a lone row is cut into whole blocks
        self._members = (T.truncdiv(width - 1, unit * layout.values) + 1) * unit
        self.threads = self._members * size(product(each.args[0] for each in self._rows))

    def run(self, block: Expr, thread: Expr) -> None:
        layout, members, row = self._layout, self._members, Tile(self._machine)
        member = self._machine.kept(block * layout.threads + thread)
        before = T.cast(block, layout.index) * (layout.threads * layout.vectors)
        first = T.cast(self._machine.kept(before + T.cast(thread, layout.index)), "int64")
        apart = layout.threads
        if self._rows:
            number = self._machine.kept(T.truncdiv(member, members))
            row.in_row(self._rows, T.cast(number, "int32"))
            first = member = self._machine.kept(member - number * members)
            apart = members
        if layout.early_start:  # only now, since the divisions above need no data
            pdl.wait()
        if not self._pass.axes:
            with only_if(member == 0):
                for to, value in self._pass.stores:
                    row.store(to, value)
            return
        span = Span(row, [self._pass], self._vectors)
        self._store(span.vectors(first, apart, layout.vectors))
        for tile in span.each_single(member, members):
            self._store(tile)

    def _store(self, tile: Tile) -> None:
        fetch(tile, plain_loads(self._pass, self._rows))
        if self._layout.early_start:
            pdl.launch_dependents()
        store(tile, self._pass, self._rows)
