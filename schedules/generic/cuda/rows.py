"""Reductions along rows on a GPU, and the maps around them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from itertools import accumulate, groupby
from typing import Any

from tvm import tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.declared.nodes import Node, product
from tuner.schedules.cuda.collective.block_reduce import BlockReduce
from tuner.schedules.cuda.ptx import pdl
from tuner.schedules.generic.access import Peeled, Vectors
from tuner.schedules.generic.cuda.config import Layout
from tuner.schedules.generic.cuda.machine import Gpu
from tuner.schedules.generic.cuda.spans import Span, fetch, plain_loads, store
from tuner.schedules.generic.kernels import Kernel, Pass
from tuner.schedules.generic.lowering.machine import only_if
from tuner.schedules.generic.lowering.tile import Tile
from tuner.schedules.generic.online import Online, online_form

_LOWEST = -3.4028234e38  # a maximum of no values, from which a difference is still a number


class Rows:
    """A thread beyond the last row repeats that row, and stores nothing."""

    def __init__(self, machine: Gpu, layout: Layout, kernel: Kernel, vectors: Vectors) -> None:
        self.machine, self.layout, self._kernel, self._vectors = machine, layout, kernel, vectors
        self._members, self._row = layout.threads_per_row * layout.cluster, Tile(machine)
        self._resident: dict[Node, list[Tile]] = {}
        self._phase, self._per_block = 0, layout.threads // layout.threads_per_row
        count = machine.operands.size(product(each.args[0] for each in kernel.rows))
        self._count = T.cast(count, "int32")
        self.blocks = (T.truncdiv(self._count - 1, self._per_block) + 1) * layout.cluster

    def place(self, block: Expr, thread: Expr) -> None:
        """Find the thread's row, and its part in that."""
        layout, self.thread, self._rank = self.layout, thread, block % self.layout.cluster
        own = block // layout.cluster * self._per_block + thread // layout.threads_per_row
        own = self.machine.kept(own)
        member = self._rank * layout.threads_per_row + thread % layout.threads_per_row
        self.has_row, self.number = own < self._count, T.min(own, self._count - 1)
        self._member = T.cast(member, "int64")

    def run(self) -> None:
        layout, passes = self.layout, self._kernel.passes
        self._reducer.start()
        self._row.in_row(self._kernel.rows, self.number)
        self._row.prepare(*self._kernel.nodes)
        if layout.early_start:
            pdl.wait()
        if layout.reads == "resident":
            self._load()
        if layout.early_start:
            pdl.launch_dependents()
        if layout.reads == "online" and (online := online_form(self._kernel)):
            self._run_online(online, *passes[:2])
            passes = passes[2:]
        for each in passes:
            (self._reduce if each.totals else self.store)(each)

    def allocate(self, pool: SMEMPool) -> None:
        layout, times = self.layout, sum(len(each.totals) for each in self._kernel.passes)
        threads = layout.threads_per_row, layout.threads, layout.cluster
        self._reducer = BlockReduce(pool, *threads, max(times, 1), "float32")

    def store(self, each: Pass) -> None:
        if not each.axes:
            with only_if(tirx.all(self.has_row, self._member == 0)), self._row.loops(()) as one:
                for to, value in each.stores:
                    one.store(to, value)
            return
        self.machine.evicts = self.layout.evict
        for tile in self.tiles(each):
            store(tile, each, self._kernel.rows, self.has_row)
        self.machine.evicts = False

    def _load(self) -> None:
        """Make each axis's tiles. If registers allow, later passes' loads start at once too."""
        layout, passes = self.layout, [each for each in self._kernel.passes if each.axes]
        member = T.cast(self._member, "int32")
        for along in dict.fromkeys(each.axes[-1] for each in passes):
            span = Span(self._row, [p for p in passes if p.axes[-1] is along], self._vectors)
            self._resident[along] = [span.vectors(member, self._members, layout.vectors)]
            if span.is_ragged:
                count = -(-span.most_singles // self._members)
                self._resident[along].append(span.single(self._member, self._members, count))
        for each in passes[: None if self._loads_early else 1]:
            for tile in self._resident[each.axes[-1]]:
                fetch(tile, self._loads(each))

    def _loads(self, each: Pass) -> list[Node]:
        totals = [name for other in self._kernel.passes for name, _ in other.totals]
        return plain_loads(each, self._kernel.rows, totals)

    def _registers(self, passes: Sequence[Pass]) -> float:
        """About how many hold a thread's values, if all the loads of these passes are in flight."""
        loads = {load for each in passes for load in self._loads(each)}
        count = sum(bool(load.axes - {*self._kernel.rows}) for load in loads)
        is_packed = self.layout.lanes == 8 and not isinstance(self._vectors, Peeled)
        return self.layout.values * ((count + 1) / 2 if is_packed else count)

    def bounded(self) -> Any:
        """Left to itself, ptxas spends so many registers on a row that fewer blocks fit an SM."""
        if self.layout.reads != "resident" or isinstance(self._vectors, Peeled):
            return nullcontext()
        passes, threads = self._kernel.passes, self.layout.threads
        held = self._registers(passes[: None if self._loads_early else 1])
        registers = math.ceil(held / 8) * 8 + (16 if threads >= 512 else 28)
        blocks = max(min(65536 // (threads * registers), 2048 // threads), 1)
        return T.attr({"tirx.launch_bounds_min_blocks_per_sm": blocks})

    @property
    def _loads_early(self) -> bool:
        layout, spare = self.layout, min(65536 / self.layout.threads, 168) - 16
        registers, first = self._registers(self._kernel.passes), self._kernel.passes[0]
        if layout.threads == 512 and first.stores and registers > 24:
            return False  # an SM would hold two blocks rather than three
        return (layout.values <= 16 or layout.threads <= 256) and registers <= spare

    def tiles(self, each: Pass) -> Iterator[Tile]:
        """The thread's tiles of a row, with their loads started."""
        for tile in self._resident.get(each.axes[-1]) or self._streamed(each):
            if each.totals or not self._resident:
                fetch(tile, plain_loads(each, self._kernel.rows))
            yield tile

    def _streamed(self, each: Pass) -> Iterator[Tile]:
        with self._row.loops(each.axes[:-1]) as line:
            span = Span(line, [each], self._vectors)
            yield from span.streamed(self._member, self._members, self.layout.vectors)

    def _reduce(self, each: Pass) -> None:
        held = [self._row.accumulators(reduction, 1, 1) for _, reduction in each.totals]
        for tile in self.tiles(each):
            _accumulate(tile, each, held)
            store(tile, each, self._kernel.rows, self.has_row)
        self._combine(each, [own[0, 0] for own in held])

    def _combine(self, each: Pass, parts: Sequence[Expr]) -> None:
        """Make the threads' parts into the row's totals. Two of a kind share their barrier."""
        machine, pairs = self.machine, zip(each.totals, parts, strict=True)
        for combine, group in groupby(pairs, lambda pair: pair[0][1].tag):
            alike = list(group)
            for some in (alike[at : at + 2] for at in range(0, len(alike), 2)):
                totals = T.alloc_local((len(some),), "float32")
                for at, (_, part) in enumerate(some):
                    T.buffer_store(totals, part, [at])
                function = partial(machine.apply, combine)
                self._reducer.reduce(totals, self._phase, function, self.thread, self._rank)
                self._phase += 1
                tiles = (tile for own in self._resident.values() for tile in own)
                for tile in (self._row, *tiles):
                    for at, ((name, _), _) in enumerate(some):
                        tile.given(name, totals[at])

    def _run_online(self, form: Online, first: Pass, second: Pass) -> None:
        """Each thread keeps the centre of its own values so far, and its totals about that."""
        machine, row, zero = self.machine, self._row, T.float32(0)
        total, *later = (row.accumulators(own, 1, 1) for _, own in first.totals + second.totals)
        count, centre = (
            row.registers(lambda *_, start=start: start, "float", 1, 1)
            for start in (zero, zero if form.is_mean else T.float32(_LOWEST))
        )

        def move_to(new: Expr) -> None:
            moved = {form.difference: machine.kept(centre[0, 0] - new)}
            for held, (_, own) in zip(later, second.totals, strict=True):
                term = machine.expression(own.args[0], moved)
                more = T.Select(count[0, 0] > zero, count[0, 0] * term, zero)
                corrected = held[0, 0] + more if form.is_mean else held[0, 0] * term
                T.buffer_store(held, corrected, [0, 0])
            T.buffer_store(centre, new, [0, 0])

        for tile in self.tiles(first):
            _accumulate(tile, first, [total])
            store(tile, first, self._kernel.rows, self.has_row)
            inside = sum(T.cast(tile.is_inside(v), "int32") for v in range(tile.count))
            seen = machine.kept(count[0, 0] + T.cast(inside * tile.lanes, "float32"))
            largest = T.max(total[0, 0], T.float32(_LOWEST))
            move_to(machine.kept(machine.div(total[0, 0], seen) if form.is_mean else largest))
            T.buffer_store(count, seen, [0, 0])
            tile.given(form.centre, centre[0, 0])
            _accumulate(tile, second, later)
        self._combine(first, [total[0, 0]])
        move_to(row.value(form.centre)(0, 0))
        self._combine(second, [held[0, 0] for held in later])


def launch_rows(parts: Sequence[Rows]) -> None:
    """One launch, in which each part has a range of the blocks."""
    layout, ends = parts[0].layout, [*accumulate(part.blocks for part in parts)]
    with T.attr({"tirx.device_entry": True}), nullcontext() if parts[1:] else parts[0].bounded():
        block = T.cta_id([ends[-1]])
        if layout.cluster > 1:
            T.cta_id_in_cluster([layout.cluster])
        thread = T.thread_id([layout.threads])
        for part, start in zip(parts, [None, *ends], strict=False):
            part.place(block if start is None else block - start, thread)
        pool = T.SMEMPool()
        for part in parts:
            part.allocate(pool)
        pool.commit()
        for part, end in zip(parts, ends, strict=True):
            is_own = tirx.all(block >= end - part.blocks, block < end)
            with only_if(is_own) if parts[1:] else nullcontext():
                part.run()


def _accumulate(tile: Tile, each: Pass, held: Sequence[tirx.Buffer]) -> None:
    """All totals share each vector's branch, in which their chains of additions overlap."""
    terms = [tile.value(reduction.args[0]) for _, reduction in each.totals]
    with T.unroll(tile.count) as vector, only_if(tile.is_inside(vector)):
        for own, term, (_, reduction) in zip(held, terms, each.totals, strict=True):
            lanes = (term(vector, lane) for lane in range(tile.lanes))
            T.buffer_store(own, reduce(tile.machine.combining(reduction), lanes, own[0, 0]), [0, 0])
