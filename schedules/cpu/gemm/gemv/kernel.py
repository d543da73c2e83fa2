"""The CPU GEMV, scheduled from the GEMM's declaration."""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import spec_of
from tuner.schedules.common import edges
from tuner.schedules.cpu.gemm.gemv.config import GemvConfig
from tuner.schedules.cpu.simd import prefetch
from tuner.schedules.device import Device, vector_lanes


def _repeating_last_rows(func: tirx.PrimFunc, matrices: int) -> tirx.PrimFunc:
    """Pad with the last row. Zeros would be made a value at a time, and no result needs them."""

    def clamped(load: tvm.ir.TensorLoad) -> Any:
        if not any(map(load.source.same_as, func.params[:matrices])):
            return load
        return load.source[tirx.min(load.indices[0], load.source.shape[0] - 1), load.indices[1]]

    def unchecked(call: tvm.ir.Call) -> Any:
        if not getattr(call.op, "name", "").endswith("if_then_else"):
            return call
        inside, value, zero = call.args
        within_k = inside.b if isinstance(inside, tirx.And) else inside
        value = tvm_ffi.structural_map(value, (tvm.ir.TensorLoad, clamped))
        return tirx.if_then_else(within_k, value, zero)

    return func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, unchecked)))


def trace(config: GemvConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    """Each lane accumulates its own part of K, and the lanes are added up last."""
    sch = s_tir.Schedule(get_operator(workload.op).declare(workload))
    product, epilogue = sch.get_sblock("product"), sch.get_sblock("epilogue")
    lanes = vector_lanes(device)
    span, parts = config.vectors * lanes, spec_of(workload).w_parts
    sch.pad_einsum(product, [config.tile_m, config.tile_n, span])
    sch.compute_inline(sch.get_sblock("dequantize_x"))
    sch.compute_inline(sch.get_sblock("dequantize_w"))
    reader = sch.get_consumers(product)[0]
    if not sch.get(reader).same_as(sch.get(epilogue)):  # the accumulators were padded too
        sch.compute_inline(reader)

    i, j, r = sch.get_loops(product)
    i_tile, i = sch.split(i, [None, config.tile_m])
    task, j = sch.split(j, [None, config.tile_n])
    step, column = sch.split(r, [None, span])
    sch.reorder(task, i_tile, step, i, j, column)
    partial = sch.rfactor(column, 2)
    task, i_tile, step, i, j, column = sch.get_loops(partial)
    sch.reverse_compute_at(product, i_tile, preserve_unit_loops=True)
    sch.reverse_compute_at(epilogue, i_tile, preserve_unit_loops=True)
    for dequantized in map(sch.get_sblock, ("x32_pad", "w32_pad")):
        sch.compute_at(dequantized, step, preserve_unit_loops=True)
        row, own = sch.get_loops(dequantized)[-2:]
        vector, lane = sch.split(own, [None, lanes])
        sch.unroll(row)
        sch.unroll(vector)
        sch.vectorize(lane)
        edges.mark(sch, vector)
    vector, lane = sch.split(column, [None, lanes])
    for loop in (i, j, vector):
        sch.unroll(loop)
    sch.vectorize(lane)
    sch.parallel(task)
    sch.decompose_reduction(partial, step)

    task, step = (sch.get(loop).loop_var for loop in (task, step))
    func = edges.split_edges(_repeating_last_rows(sch.mod["main"], 1 + parts))
    size = DTYPES[workload.dtype].itemsize
    w, ahead = func.params[1], step * span + config.prefetch // config.tile_n // size
    # Past a row's end lies the next row, and not that of the next task.
    rows = config.tile_n // parts
    ahead += tirx.Select(ahead < w.shape[1], 0 * ahead, (rows - 1) * w.shape[1])
    places = [
        part[task * rows + row, ahead + at]
        for part in func.params[1 : 1 + parts]
        for row in range(rows * bool(config.prefetch))
        for at in range(0, span, 64 // size)
    ]
    return prefetch.with_body(func, step, lambda body: prefetch.fetching(places, body))
