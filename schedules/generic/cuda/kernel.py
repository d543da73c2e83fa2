"""A declared operator's loops on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.declared.graph import Graph
from tuner.ops.declared.nodes import Node, identity, loads, product
from tuner.schedules.cuda.collective.block_reduce import BlockReduce
from tuner.schedules.cuda.layouts import TMA_ALIGNMENT
from tuner.schedules.cuda.ptx import pdl
from tuner.schedules.cuda.signature import launched
from tuner.schedules.device import Device
from tuner.schedules.generic.cuda.config import ThreadsConfig, lanes_of
from tuner.schedules.generic.cuda.machine import Gpu
from tuner.schedules.generic.fusion import Fusion, Kernel, Pass
from tuner.schedules.generic.lowering.operands import Operands
from tuner.schedules.generic.lowering.tile import PerVector, Tile


def trace(
    config: ThreadsConfig, workload: Workload, device: Device, graph: Graph, fusion: Fusion
) -> tirx.PrimFunc:
    def launch(machine: Gpu, kernel: Kernel, lanes: int) -> None:
        _Launch(machine, config, kernel, lanes).lower()

    def lower() -> None:
        machine, lanes = Gpu(Operands(graph, fusion, TMA_ALIGNMENT)), lanes_of(graph)
        for kernel in fusion.kernels:
            machine.either_width(kernel, lanes, partial(launch, machine, kernel))

    @T.prim_func
    def main() -> None:
        lower()

    return launched(main, config.early_start)


class _Launch:
    """A thread beyond the last row or column repeats the last, and neither stores nor counts.

    Without vectors, each element needs an address of its own, so a thread holds only a few at once.
    """

    def __init__(self, machine: Gpu, config: ThreadsConfig, kernel: Kernel, lanes: int) -> None:
        self._machine, self._config, self._kernel, self._lanes = machine, config, kernel, lanes
        self._elements = config.vectors * lanes if lanes > 1 else min(4 * config.vectors, 8)
        self._members, self._size = config.threads_per_row * config.cluster, machine.operands.size
        self._is_one_tile = kernel.is_map or (config.resident and lanes > 1)

    def lower(self) -> None:
        config, kernel, span = self._config, self._kernel, self._members * self._elements
        rows = T.cast(self._size(product(each.args[0] for each in kernel.rows)), "int32")
        per_block, across = config.threads // config.threads_per_row, T.int32(config.cluster)
        if kernel.is_map and kernel.passes[0].axes:
            width = self._size(kernel.passes[0].axes[0].args[0])
            across = T.cast(T.truncdiv(width - 1, span) + 1, "int32")
        with T.attr({"tirx.device_entry": True}):
            block = T.cta_id([(T.truncdiv(rows - 1, per_block) + 1) * across])
            if config.cluster > 1:
                T.cta_id_in_cluster([config.cluster])
            self._thread, row = T.thread_id([config.threads]), Tile(self._machine)
            own = self._machine.kept(
                T.truncdiv(block, across) * per_block + self._thread // config.threads_per_row
            )
            self._part = self._machine.kept(
                T.truncmod(block, across)
            )  # of the row, or of the cluster
            self._has_row, self._phase = own < rows, 0
            self._resident: dict[Node, tuple[Tile, PerVector]] = {}
            if times := sum(len(each.totals) for each in kernel.passes):
                pool = T.SMEMPool()
                self._reducer = BlockReduce(
                    pool, config.threads_per_row, config.threads, config.cluster, times, "float32"
                )
                pool.commit()
                self._reducer.start()
            row.in_row(kernel.rows, T.min(own, rows - 1))
            pdl.wait_and_launch_dependents(config.early_start)
            for each in kernel.passes:
                self._run(row, each)

    def _run(self, row: Tile, each: Pass) -> None:
        member = self._thread % self._config.threads_per_row
        if not each.axes:
            with (
                T.If(tirx.all(self._has_row, member == 0, self._part == 0)),
                T.Then(),
                row.loops(()) as one,
            ):
                for to, value in each.stores:
                    one.store(to, value)
            return
        totals = [row.accumulators(reduction, 1, 1) for _, reduction in each.totals]
        with self._tiles(row, each, member) as (tile, is_inside):
            for load in loads(*(value for _, value in each.totals + each.stores)):
                if load.axes <= {*self._kernel.rows, *each.axes}:  # all are in flight together
                    tile.value(load)
            for held, (_, reduction) in zip(totals, each.totals, strict=True):
                tile.accumulate(held, reduction, lambda vector, _: is_inside(vector))
            for to, value in each.stores:
                tile.store(to, value, lambda vector: tirx.And(self._has_row, is_inside(vector)))
        for held, (name, reduction) in zip(totals, each.totals, strict=True):
            total = T.alloc_local((1,), "float32")
            T.buffer_store(total, held[0, 0], [0])
            combine = partial(self._machine.apply, reduction.tag)
            start = self._machine.node(identity(reduction.tag, "float"))
            self._reducer.reduce(total, self._phase, combine, start, self._thread, self._part)
            self._phase += 1
            for tile in (row, *(tile for tile, _ in self._resident.values())):
                tile.given(name, total[0])

    @contextmanager
    def _tiles(self, row: Tile, each: Pass, member: Expr) -> Iterator[tuple[Tile, PerVector]]:
        """Loop over the thread's tiles of a row, each with a test of which vectors are inside."""
        along, lanes, span = each.axes[-1], self._lanes, self._members * self._elements
        width, part = self._size(along.args[0]), T.cast(self._part, "int64")
        apart = span if self._kernel.is_map else self._config.threads_per_row * lanes
        own = part * apart + T.cast(member, "int64") * lanes

        def tile_at(line: Tile, first: Expr) -> tuple[Tile, PerVector]:
            def start(vector: Expr) -> Expr:
                return first + T.cast(vector, "int64") * self._members * lanes

            count = self._elements // lanes
            tile = line.along_row(along, lambda v: T.min(start(v), width - lanes), count, lanes)
            return tile, lambda vector: start(vector) < width

        if self._is_one_tile:
            if along not in self._resident:
                self._resident[along] = tile_at(row, own)
            yield self._resident[along]
            return
        steps = T.truncdiv(width - 1, span) + 1
        with row.loops(each.axes[:-1]) as line, T.serial(steps, unroll=False) as step:
            yield tile_at(line, own + step * span)
