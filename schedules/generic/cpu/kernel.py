"""A declared operator's loops on a CPU."""

from contextlib import AbstractContextManager
from functools import partial

from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.declared.graph import Graph
from tuner.ops.declared.nodes import product
from tuner.schedules.common import polynomials
from tuner.schedules.device import Device, vector_lanes
from tuner.schedules.generic.cpu.config import CHUNK, LoopsConfig
from tuner.schedules.generic.fusion import Fusion, Kernel, Pass
from tuner.schedules.generic.lowering.arithmetic import unsigned
from tuner.schedules.generic.lowering.operands import Operands
from tuner.schedules.generic.lowering.tile import Lanes, Machine, PerVector, Tile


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

    def each_lane(self, lanes: int) -> AbstractContextManager[Expr]:
        loop: AbstractContextManager[Expr] = T.vectorized(lanes)
        return loop

    def load(self, name: str, offset: Expr) -> Expr:
        view, start = self._views[name]
        return view[start + offset]

    def load_vectors(self, name: str, offsets: PerVector, count: int, lanes: int) -> Lanes:
        return lambda vector, lane: self.load(name, offsets(vector) + T.cast(lane, "int64"))

    def load_spans(self, name: str, offsets: PerVector, count: int, lanes: int, step: int) -> Lanes:
        """The last vector overlaps the one before, since the tensor may end with the last lane."""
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


def trace(
    config: LoopsConfig, workload: Workload, device: Device, graph: Graph, fusion: Fusion
) -> tirx.PrimFunc:
    def lower() -> None:
        machine = _Cpu(Operands(graph, fusion))
        for kernel in fusion.kernels:
            machine.either_width(
                kernel, vector_lanes(device), partial(_tasks, machine, config, kernel)
            )

    @T.prim_func
    def main() -> None:
        T.func_attr({"tirx.noalias": True})
        lower()

    return polynomials.expanded(main)


def _tasks(machine: Machine, config: LoopsConfig, kernel: Kernel, lanes: int) -> None:
    """A task is a row, or a chunk of a map's row."""
    size, row = machine.operands.size, Tile(machine)
    rows = size(product(each.args[0] for each in kernel.rows))
    is_chunked = kernel.is_map and bool(kernel.passes[0].axes)
    chunks = (
        T.truncdiv(size(kernel.passes[0].axes[0].args[0]) - 1, CHUNK) + 1
        if is_chunked
        else T.int64(1)
    )
    with (T.parallel if config.parallel else T.serial)(rows * chunks) as task:
        row.in_row(kernel.rows, T.truncdiv(task, chunks))
        for each in kernel.passes:
            if not each.axes:
                for to, value in each.stores:
                    row.store(to, value)
                continue
            first, end = T.int64(0), size(each.axes[-1].args[0])
            if is_chunked:
                first = T.truncmod(task, chunks) * CHUNK
                end = T.min(first + CHUNK, end)
            _sweep(row, each, first, end, config.vectors, lanes)


def _sweep(row: Tile, each: Pass, first: Expr, end: Expr, count: int, lanes: int) -> None:
    """Whole tiles come first, and then single vectors. The last may overlap the one before it."""
    along, span = each.axes[-1], count * lanes
    totals = [row.accumulators(reduction, count, lanes) for _, reduction in each.totals]
    last = row.machine.operands.size(along.args[0]) - lanes

    def work(tile: Tile, counts: Lanes | None) -> None:
        for held, (_, reduction) in zip(totals, each.totals, strict=True):
            tile.accumulate(held, reduction, counts)
        for to, value in each.stores:
            tile.store(to, value)

    with row.loops(each.axes[:-1]) as line:
        tiles = T.truncdiv(end - first, span)
        with T.serial(tiles) as step:
            starts = lambda v: first + step * span + T.cast(v, "int64") * lanes  # noqa: E731
            work(line.along_row(along, starts, count, lanes), None)
        rest = first + tiles * span
        with T.serial(T.truncdiv(end - rest + lanes - 1, lanes), unroll=False) as step:
            start = rest + step * lanes
            repeated = T.cast(T.max(start - last, T.int64(0)), "int32")
            tile = line.along_row(along, lambda _: T.min(start, last), 1, lanes)
            work(tile, lambda _, lane: repeated <= lane)
    for held, (name, reduction) in zip(totals, each.totals, strict=True):
        row.given(name, _folded(row, held, reduction.tag))


def _folded(row: Tile, totals: tirx.Buffer, combine: str) -> Expr:
    """Combine the vectors, and then halves of the lanes until one is left."""
    count, lanes = map(int, totals.shape)

    def halved(source: tirx.Buffer, vectors: int, width: int) -> tirx.Buffer:
        down, across = (vectors, 0) if vectors < int(source.shape[0]) else (0, width)
        return row.registers(
            lambda v, i: row.machine.apply(combine, source[v, i], source[v + down, i + across]),
            "float", vectors, width,
        )  # fmt: skip

    while count * lanes > 1:
        count, lanes = (count // 2, lanes) if count > 1 else (1, lanes // 2)
        totals = halved(totals, count, lanes)
    return totals[0, 0]
