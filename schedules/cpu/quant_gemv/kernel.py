"""The operators on a quantised weight, scheduled from their declarations."""

from typing import Any

from tvm import s_tir, tirx

from tuner.ops import Workload
from tuner.ops.quant_gemv.declaration import declare_gemv, declare_values, decoding_blocks, part_of
from tuner.ops.quant_gemv.reference import format_of
from tuner.ops.weights.ggml.formats import PANEL
from tuner.schedules.cpu.quant_gemv.config import DequantizeConfig, QuantConfig
from tuner.schedules.cpu.simd import prefetch
from tuner.schedules.cpu.simd.words import quant_dot
from tuner.schedules.device import Device, vector_lanes


def _unroll(sch: s_tir.Schedule, loops: Any, lanes: int) -> None:
    """Unroll these loops, but vectorise the last `lanes` steps of the innermost."""
    *outer, last = loops
    vector, lane = sch.split(last, [None, lanes])
    for loop in (*outer, vector):
        sch.unroll(loop)
    sch.vectorize(lane)


def trace(config: QuantConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    """A step is unrolled, so that the place of every field is a constant."""
    format, lanes = format_of(workload), config.lanes(device)
    dot = quant_dot(config.dot, format)
    sch = s_tir.Schedule(declare_gemv(workload, config.tile_m, own_dot=dot))
    if config.tile_m > 1:
        sch.parallel(sch.fuse(*sch.get_loops(sch.get_sblock("quantise"))))
    for name in ("values", "rounded", "bytes"):
        sch.vectorize(sch.get_loops(sch.get_sblock(name))[-1])

    product = sch.get_sblock("product")
    i, panel, lane, step, place = sch.get_loops(product)
    i_tile, i = sch.split(i, [None, config.tile_m])
    sch.reorder(panel, i_tile, step, place, i, lane)
    for block in map(sch.get_sblock, decoding_blocks(format)):
        sch.compute_at(block, place, preserve_unit_loops=True)
        _unroll(sch, sch.get_loops(block)[4:], lanes)
    sch.reverse_compute_at(sch.get_sblock("store"), i_tile, preserve_unit_loops=True)
    _unroll(sch, (place, i, lane), lanes)
    sch.parallel(panel)
    sch.decompose_reduction(product, step)

    func = sch.mod["main"]
    panel, step, place = (sch.get(v).loop_var for v in (panel, step, place))
    (x, w, *_), lines = func.params, -(-format.words * part_of(format) // format.step)

    def in_order(body: tirx.Stmt) -> tirx.Stmt:
        """Without a branch between the parts, LLVM shuffles their loads and spills their codes."""
        first = config.prefetch // (4 * PANEL) + place * lines
        places = [w[panel, step, first + line, 0] for line in range(lines) if config.prefetch]
        inside = step * format.step + place * part_of(format) < x.shape[1]
        return tirx.IfThenElse(inside, prefetch.fetching(places, body), None)

    return prefetch.with_body(func, place, in_order)


def trace_values(config: DequantizeConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    format, lanes = format_of(workload), vector_lanes(device)
    sch = s_tir.Schedule(declare_values(workload))
    panel, step, _, column = sch.get_loops(sch.get_sblock("values"))
    for block in map(sch.get_sblock, decoding_blocks(format)):
        sch.compute_at(block, step)
        _unroll(sch, sch.get_loops(block)[2:], lanes)
    sch.vectorize(sch.split(column, [None, lanes])[1])
    if config.parallel:
        sch.parallel(panel)
    return sch.mod["main"]
