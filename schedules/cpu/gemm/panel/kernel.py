"""The panel GEMM, scheduled from its declaration."""

from functools import cache
from typing import Any

from tvm import s_tir, tirx
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.gemm.epilogue import epilogue_of
from tuner.ops.gemm.options import GemmSpec, spec_of
from tuner.schedules.common import edges, polynomials
from tuner.schedules.common.intrinsics import register_intrinsic
from tuner.schedules.cpu.gemm.panel.blocking import Blocking
from tuner.schedules.cpu.gemm.panel.config import PanelConfig
from tuner.schedules.cpu.gemm.panel.declaration import declare
from tuner.schedules.cpu.gemm.panel.machine import Machine, MatrixUnit
from tuner.schedules.cpu.simd import prefetch, words
from tuner.schedules.device import Device

_UNROLLED = 2  # steps of K; 4 and 16 are no faster


def _prefetch(place: Any, level: int) -> None:
    T.evaluate(prefetch.hint(place, level))


@cache
def _transposition(lanes: int) -> str:
    """An intrinsic that transposes a square in registers: log2(lanes) rounds of interleaving."""
    side = T.int64(lanes)

    def square(is_code: bool) -> Any:
        handle, strides = T.arg("square", T.handle()), (tirx.Var("stride", "int64"), T.int64(1))
        return T.match_buffer(handle, (side, side), "int32", strides=strides, offset_factor=1)

    def transpose(source: Any, into: Any, i: Any, j: Any) -> None:
        T.buffer_store(into, source[j, i], [i, j])

    def shuffle(source: Any, into: Any) -> None:
        half, whole = lanes // 2, T.Ramp(T.int64(0), T.int64(1), lanes)
        rows = [source[row, whole] for row in range(lanes)]
        orders = [[first + at // 2 + at % 2 * lanes for at in range(lanes)] for first in (0, half)]
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [T.Bind(T.Shuffle(list(pair), order)) for pair in pairs for order in orders]
        for at, row in enumerate(rows):
            T.buffer_store(into, row, [at, whole])

    return register_intrinsic(f"tuner_transpose_{lanes}", [square] * 2, "SS", transpose, shuffle)


def trace(config: PanelConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    spec, blocking = spec_of(workload), config.blocking(device)
    sch = declared(spec, blocking, config.prefetch)
    for tile in ("tile", "excess")[: 1 + (spec.acc_dtype == "int32")]:
        for stage in ("load", "product", "rest", "save"):
            row, vector, lane = sch.get_loops(sch.get_sblock(f"{tile}_{stage}"))[-3:]
            sch.unroll(row)
            sch.unroll(vector)
            sch.vectorize(lane)
        product, rest = (sch.get_sblock(f"{tile}_{stage}") for stage in ("product", "rest"))
        for block in (product, rest):
            sch.decompose_reduction(block, sch.get_loops(block)[0])
        sch.unroll(sch.split(sch.get_loops(product)[0], [None, _UNROLLED])[1])
    for name, value in words.imports(spec.x_dtype).items():
        sch.annotate(sch.get_loops(sch.get_sblock("task"))[0], name, value)
    return finished(sch, spec, blocking)


def declared(
    spec: GemmSpec, blocking: Blocking, prefetches: bool, unit: MatrixUnit | None = None
) -> s_tir.Schedule:
    machine = Machine(words.MULTIPLY_ADD[spec.x_dtype], _prefetch if prefetches else None, unit)
    return s_tir.Schedule(declare(spec, blocking, machine))


def finished(sch: s_tir.Schedule, spec: GemmSpec, blocking: Blocking) -> tirx.PrimFunc:
    """Schedule all but the products: the packing, the epilogue and the threads."""
    if not spec.prepacked:
        row, word = sch.get_loops(sch.get_sblock("gather"))
        sch.unroll(row)
        sch.vectorize(word)
        edges.mark(sch, row)
        sch.tensorize(sch.get_loops(sch.get_sblock("transpose"))[0], _transposition(blocking.lanes))
    row_tile, row, column, vector, lane = sch.get_loops(sch.get_sblock("epilogue"))
    if blocking.along_n and epilogue_of(spec).span == 1:
        sch.vectorize(lane)
        edges.mark(sch, lane)
    if not blocking.along_n:  # y is still written row by row
        sch.reorder(column, vector, lane, row_tile, row)
    (task,) = sch.get_loops(sch.get_sblock("task"))
    sch.parallel(task)
    return polynomials.expanded(edges.split_edges(sch.mod["main"]))
