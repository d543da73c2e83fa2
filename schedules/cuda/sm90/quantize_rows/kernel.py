"""The declaration's ratios, rounded and packed in registers, and lifted through shared memory."""

from dataclasses import replace
from functools import partial, reduce
from typing import Any

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import PrimFunc

from tuner.ops import Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.low_precision import LARGEST
from tuner.ops.declared.base import read_own
from tuner.ops.fused_quantize import declaration as fused_quantize
from tuner.ops.fused_quantize.op import FusedQuantize
from tuner.ops.quantize_rows import declaration as quantize_rows
from tuner.ops.quantize_rows.options import SMALLEST_SCALE
from tuner.ops.weights.sparse.patterns import PATTERNS
from tuner.schedules.cuda.ptx import shuffles
from tuner.schedules.cuda.ptx.memory import address
from tuner.schedules.cuda.sm90.gemm.mainloop import lifting
from tuner.schedules.device import Device
from tuner.schedules.generic.cuda.config import GroupsConfig
from tuner.schedules.generic.cuda.kernel import lowered
from tuner.schedules.generic.cuda.rows import Rows
from tuner.schedules.generic.fusion import by_rows, by_stages
from tuner.schedules.generic.kernels import Pass
from tuner.schedules.generic.lowering.machine import only_if

_RESULTS = ("codes", "scales")


def trace(config: GroupsConfig, workload: Workload, device: Device, template: Any) -> PrimFunc:
    op, layout = template.operator, template.layout(config, workload)
    is_fused, spec = isinstance(op, FusedQuantize), op.spec(workload)
    declare = (fused_quantize if is_fused else quantize_rows).declare
    graph = read_own(declare(op, workload, coded=False), workload.dtype)
    codes, *scales = graph.results
    graph = replace(graph, results=(replace(codes, dtype=spec.out_dtype), *scales))
    fusion = by_rows(graph) or by_stages(graph, 1)

    class Lifted(_Lifted):
        windows = PATTERNS[spec.lift].windows if spec.lifts else 0

    class Grouped(_Grouped):
        size = spec.group_size

    rows: type[Rows] = Lifted if spec.lifts else Rows
    if not op.is_by_rows(workload):
        graph, rows = replace(graph, results=op.graph(workload).results), Grouped
    return lowered(graph, fusion, layout, device, template.alignment(workload), rows)


class _Grouped(Rows):
    """It is given values and not ratios. Neighbouring threads find each group's scale."""

    size: int

    def store(self, each: Pass) -> None:
        if not each.axes:
            super().store(each)
            return
        machine, (tile,), ((_, value),) = self.machine, self.tiles(each), each.stores
        (dtype, codes, _), (_, scales, _) = map(machine.operands.tensors.__getitem__, _RESULTS)
        values, largest = tile.value(value), T.alloc_local((tile.count,), "float32")
        larger = partial(machine.apply, "max")
        with T.unroll(tile.count) as vector:
            own = reduce(larger, (T.abs(values(vector, lane)) for lane in range(tile.lanes)))
            T.buffer_store(largest, T.Select(tile.is_inside(vector), own, T.float32(0)), [vector])
        shuffles.warp_reduce(largest, self.size // tile.lanes, larger)
        with T.unroll(tile.count) as vector, only_if(T.And(self.has_row, tile.is_inside(vector))):
            column, least = tile.starts(vector), T.float32(SMALLEST_SCALE)
            scale = machine.kept(larger(largest[vector] / T.float32(LARGEST[dtype]), least))
            inverse = machine.kept(T.float32(1) / scale)
            offset = T.cast(self.number, "int64") * codes.shape[1] + column
            machine.store_vector(
                "codes", offset, lambda at: values(vector, at) * inverse, tile.lanes
            )
            with only_if(column % self.size == 0):
                T.evaluate(
                    T.ptx["st.global.f32"](address(scales, self.number, column // self.size), scale)
                )


class _Lifted(Rows):
    """It stores a row's codes in shared memory, and from there four windows at a time."""

    windows: int  # in each group of the pattern

    def allocate(self, pool: SMEMPool) -> None:
        super().allocate(pool)
        self._dtype, self._codes, _ = self.machine.operands.tensors["codes"]
        layout, self._per_byte = self.layout, DTYPES[self._dtype].per_element
        shape = layout.threads // layout.threads_per_row, layout.span // self._per_byte
        self._staged = pool.alloc(shape, "uint8", align=16)

    def store(self, each: Pass) -> None:
        if not each.axes:
            super().store(each)
            return
        threads, pair, ((_, ratio),) = self.layout.threads_per_row, 2 // self._per_byte, each.stores

        def place(byte: Expr) -> Expr:
            return self._staged.ptr_to([self.thread // threads, T.cast(byte, "int32")])

        (tile,) = self.tiles(each)
        ratios, kind = tile.value(ratio), "v2.b32" if pair == 2 else "b32"
        with T.unroll(tile.count) as vector, only_if(tile.is_inside(vector)):
            packed = self.machine.packed(lambda lane: ratios(vector, lane), self._dtype, tile.lanes)
            to = place(tile.starts(vector) // self._per_byte)
            T.evaluate(T.ptx[f"st.shared.{kind}"](to, *(packed[0, at] for at in range(pair))))
        T.evaluate(T.cuda.cta_sync())
        words = T.alloc_local((2 * pair,), "uint32")
        pairs = T.cast(self.machine.operands.size(each.axes[0].args[0]), "int32") // 2
        steps = T.cast(self._codes.shape[1], "int32") // (8 * pair)
        with only_if(self.has_row), T.serial(self.thread % threads, steps, step=threads) as at:
            lifting.gather(
                words, at * 4, self.windows, pairs, 8 * pair, "shared", lambda i: place(i * pair)
            )
            to = address(self._codes, self.number, at * 8 * pair)
            T.evaluate(
                T.ptx[f"st.global.v{2 * pair}.b32"](to, *(words[i] for i in range(2 * pair)))
            )
