"""The operators on a quantised weight on any GPU, scheduled from their declarations."""

from collections.abc import Sequence

from tvm import s_tir, tirx
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.quant_gemv.declaration import Dot, declare_gemv, declare_values, decoding_blocks
from tuner.ops.quant_gemv.reference import format_of
from tuner.ops.weights.ggml.formats import PANEL
from tuner.schedules.cuda.portable.quant_gemv.config import DequantizeConfig, QuantConfig
from tuner.schedules.cuda.portable.threads import spread, thread_each
from tuner.schedules.device import Device


def _dp4a(total: Expr, codes: Sequence[Expr], xs: Sequence[Expr]) -> Expr:
    for code, x in zip(codes, xs, strict=True):
        total = T.call_pure_extern("int32", "__dp4a", code, x, total)
    return total


def _round_x(sch: s_tir.Schedule) -> None:
    """Schedule the quantisation of x, with a thread for each group."""
    stage = sch.get_sblock("quantise")
    for block in sch.get_child_blocks(stage):
        if sch.get(block).name_hint not in ("bytes", "factors"):  # which write the scratch
            sch.set_scope(block, 0, "local")
        for loop in sch.get_loops(block):
            sch.unroll(loop)
    thread_each(sch, sch.fuse(*sch.get_loops(stage)), 32)


def trace(config: QuantConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    """The threads' partial sums meet in shared memory, and are added in a fixed order."""
    format, threads = format_of(workload), config.split_k * PANEL
    sch = s_tir.Schedule(declare_gemv(workload, config.tile_m, config.panels, Dot(_dp4a)))
    product, store = sch.get_sblock("product"), sch.get_sblock("store")
    i, panel, lane, step, place = sch.get_loops(product)
    i_tile, i = sch.split(i, [None, config.tile_m])
    task, panel = sch.split(panel, [None, config.panels])
    k_tile, split = sch.split(step, [None, config.split_k])
    sch.reorder(task, i_tile, split, lane, k_tile, place, panel, i)
    partial = sch.rfactor(split, 0)
    _, i_tile, split, lane, k_tile, place, panel, i = sch.get_loops(partial)
    sch.reverse_compute_at(product, i_tile, preserve_unit_loops=True)
    sch.reverse_compute_at(store, i_tile, preserve_unit_loops=True)
    sch.set_scope(partial, 0, "shared")
    sch.reverse_compute_at(sch.cache_write(partial, 0, "local"), lane, preserve_unit_loops=True)
    for block in map(sch.get_sblock, decoding_blocks(format)):
        sch.set_scope(block, 0, "local")
        sch.compute_at(block, panel, preserve_unit_loops=True)
        for loop in sch.get_loops(block)[7:]:
            sch.unroll(loop)
    for loop in (place, panel, i):
        sch.unroll(loop)
    sch.set_scope(product, 0, "shared")
    splits, *outputs = sch.get_loops(product)[2:]
    sch.reorder(*outputs, splits)
    spread(sch, sch.fuse(*outputs), threads)
    spread(sch, sch.fuse(*sch.get_loops(store)[2:]), threads)
    sch.bind(sch.fuse(split, lane), "threadIdx.x")
    sch.bind(sch.fuse(*sch.get_loops(partial)[:2]), "blockIdx.x")
    _round_x(sch)
    sch.decompose_reduction(partial, k_tile)
    return sch.mod["main"]


def trace_values(config: DequantizeConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    format = format_of(workload)
    sch = s_tir.Schedule(declare_values(workload))
    panel, step, lane, column = sch.get_loops(sch.get_sblock("values"))
    for block in map(sch.get_sblock, decoding_blocks(format)):
        sch.set_scope(block, 0, "shared")
        sch.compute_at(block, step)
        spread(sch, sch.fuse(*sch.get_loops(block)[2:]), config.threads)
    spread(sch, sch.fuse(lane, column), config.threads)
    sch.bind(sch.fuse(panel, step), "blockIdx.x")
    return sch.mod["main"]
