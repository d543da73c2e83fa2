"""Grouped products and experts on any GPU. Neighbouring threads read neighbouring weights.

So a warp has one result if a weight's rows run along K, and 32 results if it is transposed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import add
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload, get_operator
from tuner.ops.moe.declaration import (
    Given,
    biased,
    gate_up_row,
    is_expert,
    mixed,
    parameters,
    weight,
)
from tuner.ops.moe.options import ExpertsSpec
from tuner.ops.tir.expressions import as_float
from tuner.ops.tir.parameters import scratch_parameter
from tuner.schedules.cuda.portable.experts.config import ExpertsConfig
from tuner.schedules.cuda.ptx.arithmetic import in_registers
from tuner.schedules.cuda.ptx.shuffles import warp_reduce
from tuner.schedules.device import Device
from tuner.schedules.generic.lowering.machine import only_if


def trace(config: ExpertsConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    op = get_operator(workload.op)

    def launch() -> None:
        given, sizes = parameters(op, workload)
        kernel = _Kernel(config, ExpertsSpec.of(workload), given)
        getattr(kernel, op.name)(*sizes)

    @T.prim_func
    def main() -> None:
        launch()

    return main


class _Kernel:
    def __init__(self, config: ExpertsConfig, spec: ExpertsSpec, given: Given) -> None:
        self.config, self.spec, self.given = config, spec, given
        self.members = 1 if spec.transposed else 32

    def grouped_gemm(self, m: Any, groups: Any, n: Any, k: Any) -> None:
        given, y = self.given, self.given["y"]
        with self._results(m, n) as (i, j):
            group = T.alloc_local((1,), "int64")
            T.buffer_store(group, groups, [0])
            with T.serial(groups) as back, only_if(i < given["offsets"][groups - 1 - back]):
                T.buffer_store(group, groups - 1 - back, [0])
            own = T.min(group[0], groups - 1)
            total = self._sum(lambda r: given["x"][i, r], "w", own, j, k)
            value = T.Select(group[0] < groups, biased(total, given, "bias", own, j), 0.0)
            self._store(y, value, i, j)

    def moe(self, tokens: Any, experts: Any, k: Any, hidden: Any, inner: Any) -> None:
        given, spec, ids = self.given, self.spec, self.given["ids"]
        values = T.decl_buffer((tokens * k, inner), "float32", scratch_parameter().data, align=4)
        with self._results(tokens * k, inner) as (pair, j):
            token, slot = in_registers([pair // k, pair % k], "int64")
            (expert,) = in_registers([ids[token, slot]], "int64")
            with only_if(is_expert(expert, experts)):

                def part(at: int) -> Any:
                    row = gate_up_row(at, j, inner, spec)
                    total = self._sum(
                        lambda r: given["x"][token, r], "gate_up", expert, row, hidden
                    )
                    return biased(total, given, "gate_up_bias", expert, row)

                self._store(values, mixed(part, spec), pair, j)
        with self._results(tokens, hidden) as (token, j):
            result = T.alloc_local((1,), "float32")
            T.buffer_store(result, T.float32(0), [0])
            with T.serial(k) as slot, only_if(is_expert(ids[token, slot], experts)):
                (expert,) = in_registers([ids[token, slot]], "int64")
                total = self._sum(lambda r: values[token * k + slot, r], "down", expert, j, inner)
                own = biased(total, given, "down_bias", expert, j) * given["weights"][token, slot]
                T.buffer_store(result, result[0] + own, [0])
            self._store(given["y"], result[0], token, j)

    @contextmanager
    def _results(self, rows: Any, columns: Any) -> Iterator[list[Any]]:
        """Launch a kernel, and yield the row and the column of a thread's result."""
        each = self.config.threads // self.members
        with T.attr({"tirx.device_entry": True}):
            block = T.cta_id([T.cast(T.ceildiv(rows * columns, each), "int32")])
            thread = T.thread_id([self.config.threads])
            self.member = T.cast(thread % self.members, "int64")
            index = T.cast(block, "int64") * each + T.cast(thread // self.members, "int64")
            with only_if(index < rows * columns):
                yield in_registers([index // columns, index % columns], "int64")

    def _sum(self, x: Callable[[Any], Any], w: str, expert: Any, row: Any, k: Any) -> Any:
        """Every member gets it."""
        total, span = T.alloc_local((1,), "float32"), self.config.loads * self.members

        def add_term(r: Any) -> None:
            term = as_float(x(r)) * weight(self.given, w, expert, row, r, self.spec)
            T.buffer_store(total, total[0] + term, [0])

        T.buffer_store(total, T.float32(0), [0])
        with T.serial(k // span) as step, T.unroll(self.config.loads) as at:
            add_term(step * span + T.cast(at * self.members, "int64") + self.member)
        with T.serial(T.ceildiv(k % span - self.member, self.members)) as at:
            add_term(k // span * span + at * self.members + self.member)
        warp_reduce(total, self.members, add)
        return total[0]

    def _store(self, into: Any, value: Any, *place: Any) -> None:
        with only_if(self.member == 0):
            T.buffer_store(into, T.cast(value, into.dtype), [*place])
