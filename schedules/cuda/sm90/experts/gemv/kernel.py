"""Experts for a few tokens, in two launches that stream the weights into registers.

Neighbouring blocks have the same rows for different slots, so that slots which share an expert
read it from memory once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import add
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.moe.declaration import Given, gate_up_row, is_expert, mixed, parameters
from tuner.ops.moe.options import ExpertsSpec
from tuner.schedules.cuda.layouts import TMA_ALIGNMENT
from tuner.schedules.cuda.ptx import memory, pdl, shuffles
from tuner.schedules.cuda.ptx.arithmetic import in_registers, to_float
from tuner.schedules.cuda.ptx.memory import View, address
from tuner.schedules.cuda.signature import launched, scratch_argument
from tuner.schedules.cuda.sm90.experts.gemv.chunks import Weight
from tuner.schedules.cuda.sm90.experts.gemv.config import TILE, ExpertsGemvConfig
from tuner.schedules.cuda.sm90.experts.routing import load_word
from tuner.schedules.cuda.sm90.gemm.mainloop.expansion import needs_fma
from tuner.schedules.device import Device
from tuner.schedules.generic.lowering.machine import only_if


def trace(config: ExpertsGemvConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    def body() -> None:
        given, sizes = parameters(get_operator("moe"), workload, "int32", TMA_ALIGNMENT)
        kernel = _Kernel(config, ExpertsSpec.of(workload), device, given, *sizes)
        kernel.gate_up()
        kernel.down()

    @T.prim_func
    def main() -> None:
        body()

    return launched(main, config.early_start)


class _Kernel:
    def __init__(
        self,
        config: ExpertsGemvConfig,
        spec: ExpertsSpec,
        device: Device,
        given: Given,
        *sizes: Expr,
    ) -> None:
        self.by_fma = needs_fma(spec.dtype, device)
        self.config, self.spec, self.given, self.span = config, spec, given, config.span(spec)
        self.tokens, self.experts, self.k, self.hidden, self.inner = sizes
        kind = tvm_ffi.dtype(DTYPES[spec.dtype].kernel_name)
        self.values = View(scratch_argument().data, (self.tokens * self.k, self.inner), kind)

    def gate_up(self) -> None:
        """A block has 16 inner values of one slot. Each warp has the gates or the ups."""
        spec, given, warps = self.spec, self.given, self.config.warps
        with self._blocks(self.tokens * self.k, self.inner, warps) as (slot, column):
            w = self._weight("gate_up", spec.parts * self.inner, self.hidden)
            if self.config.early_start:
                pdl.wait()
            expert, part = load_word(given["ids"], 0, slot), self.warp % spec.parts
            top = 2 * column + part * TILE if spec.interleaved else part * self.inner + column
            token, top = in_registers([T.truncdiv(slot, self.k), top], "int32")
            with only_if(is_expert(expert, self.experts)):
                own = T.min(column + self.thread, self.inner - 1)
                rows = [gate_up_row(at, own, self.inner, spec) for at in range(spec.parts)]
                biases = [self._bias("gate_up", expert, row) for row in rows]
                step = warps // spec.parts * self.span
                with T.serial(
                    self.warp // spec.parts * self.span, w.k, step=step, unroll=False
                ) as first:
                    self._launch_dependents(first + step >= w.k)
                    self._add(
                        w.product(expert, top, first, lambda at: address(given["x"], token, at))
                    )
                self._publish()

                def total(at: int) -> Expr:
                    row = gate_up_row(at, self.thread, TILE, spec)
                    warps_of = (
                        own * spec.parts + row // TILE for own in range(warps // spec.parts)
                    )
                    return reduce(
                        add, (self.partial[own, row % TILE] for own in warps_of), biases[at]
                    )

                with only_if(T.And(self.thread < TILE, column + self.thread < self.inner)):
                    sums = in_registers([*map(total, range(spec.parts))], "float32")
                    self._store(self.values, slot, column, mixed(sums.__getitem__, spec))

    def down(self) -> None:
        """A block has 16 columns of one token. Its warps take the chunks of all its slots in turn.

        The first launch has waited for the routing, so this one may read that at once.
        """
        given, warps, chunks = self.given, self.config.down_warps, T.ceildiv(self.inner, self.span)
        with self._blocks(self.tokens, self.hidden, warps) as (token, column):
            w = self._weight("down", self.hidden, self.inner)
            if self.config.early_start:
                with T.serial(self.warp, self.k, step=warps) as at:
                    expert = load_word(given["ids"], token, at)
                    with only_if(is_expert(expert, self.experts)):
                        w.prefetch(expert, column)
                pdl.wait()
            with T.serial(self.warp, self.k * chunks, step=warps, unroll=False) as item:
                slot, chunk = in_registers(
                    [T.truncdiv(item, chunks), T.truncmod(item, chunks)], "int32"
                )
                self._launch_dependents(item + warps >= self.k * chunks)
                expert = load_word(given["ids"], token, slot)
                factor = load_word(given["weights"], token, slot, "float32")
                with only_if(is_expert(expert, self.experts)):
                    rows = (T.min(column + self.lane // 4 + at, w.n - 1) for at in (0, 8))
                    biases = [self._bias("down", expert, row) for row in rows]
                    sums = w.product(
                        expert, column, chunk * self.span,
                        lambda at: address(self.values, token * self.k + slot, at),
                    )  # fmt: skip
                    is_first = T.And(chunk == 0, self.lane % 4 == 0)
                    pairs = zip(sums, biases, strict=True)
                    self._add(
                        [(own + T.Select(is_first, bias, 0.0)) * factor for own, bias in pairs]
                    )
            self._publish()
            with only_if(T.And(self.thread < TILE, column + self.thread < self.hidden)):
                total = reduce(add, (self.partial[own, self.thread] for own in range(warps)))
                self._store(given["y"], token, column, total)

    @contextmanager
    def _blocks(self, rows: Expr, columns: Expr, warps: int) -> Iterator[list[Expr]]:
        """Launch a block for each tile of a result, and yield its row and its first column."""
        with (
            T.attr({"tirx.device_entry": True}),
            T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1}),
        ):
            block = T.cta_id([rows * T.ceildiv(columns, TILE)])
            self.warp, self.lane = T.warp_id([warps]), T.lane_id([32])
            self.thread, pool = self.warp * 32 + self.lane, T.SMEMPool()
            self.partial = pool.alloc((warps, TILE), "float32", align=16)
            pool.commit()
            self.sums = in_registers([0, 0], "float32")[0].source
            yield in_registers([T.truncmod(block, rows), T.truncdiv(block, rows) * TILE], "int32")

    def _weight(self, name: str, n: Expr, k: Expr) -> Weight:
        scale = self.given.get(f"{name}_scale")
        return Weight(self.config, self.spec, self.given[name], scale, n, k, self.lane, self.by_fma)

    def _bias(self, name: str, expert: Expr, row: Expr) -> Expr:
        if not self.spec.bias:
            return T.float32(0)
        source = address(self.given[f"{name}_bias"], expert, row)
        return to_float(memory.load_values(source, 1, self.spec.dtype)[0], self.spec.dtype)

    def _launch_dependents(self, is_last_chunk: Expr) -> None:
        if self.config.early_start:
            with only_if(is_last_chunk):
                pdl.launch_dependents()

    def _add(self, sums: list[Expr]) -> None:
        for at, own in enumerate(sums):
            T.buffer_store(self.sums, self.sums[at] + own, [at])

    def _publish(self) -> None:
        """Give the block each warp's sums for its 16 rows."""
        shuffles.warp_reduce(self.sums, 4, add)
        with only_if(self.lane % 4 == 0):
            for at in range(2):
                T.buffer_store(self.partial, self.sums[at], [self.warp, self.lane // 4 + 8 * at])
        T.evaluate(T.cuda.cta_sync())

    def _store(self, into: Any, row: Expr, column: Expr, value: Expr) -> None:
        words = [T.reinterpret("uint32", *in_registers([value], "float32"))]
        memory.store_values(address(into, row, column + self.thread), words, self.spec.dtype)
