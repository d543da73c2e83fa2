"""Attention on any GPU, scheduled from the declaration. A block's threads share every step."""

import tvm_ffi
from tvm import s_tir, tirx

from tuner.ops import Workload, get_operator
from tuner.ops.attention.declaration import declare
from tuner.ops.attention.tiling import Tiling
from tuner.ops.attention.variant import Variant
from tuner.schedules.cuda.portable.attention.config import AttentionConfig
from tuner.schedules.cuda.portable.threads import spread
from tuner.schedules.device import Device


def trace(
    config: AttentionConfig, workload: Workload, device: Device, tiling: Tiling
) -> tirx.PrimFunc:
    sch = s_tir.Schedule(declare(get_operator(workload.op), workload, tiling))
    threads, variant = config.threads, Variant.of(workload)
    sch.bind(sch.get_loops(sch.get_sblock("worker"))[0], "blockIdx.x")
    written = [
        "queries", "bounds", "clear_acc", "clear_total", "clear_largest", "load_k",
        "weigh", "load_v", "out", *(["keep"] if tiling.full_row else ["before", "factors"]),
        *["pad"] * (variant.cache.v_dim % tiling.tile_dim > 0),
        *["modify"] * variant.changes_scores, *["positions"] * bool(variant.score_mod),
    ]  # fmt: skip
    for block in map(sch.get_sblock, written):
        spread(sch, sch.fuse(*sch.get_loops(block)), threads)
    for name in ("largest", "total", "multiply", "pv"):
        block = sch.get_sblock(name)
        *shared, row, r = sch.get_loops(block)
        if len(shared) == 2:
            shared[1], own = sch.split(shared[1], [None, tiling.tile_dim])
            sch.reorder(row, r, own)
            sch.unroll(own)
        element = sch.fuse(*shared, row)
        sch.set_scope(block, 0, "local")
        sch.reverse_compute_at(sch.get_sblock(f"{name}_store"), element)
        spread(sch, element, threads)
        sch.decompose_reduction(block, r)
    return _with_all_registers(sch.mod["main"])


def _with_all_registers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Set launch bounds, or ptxas spills to fit more blocks than shared memory has room for."""

    def bounded(loop: tirx.For) -> tirx.Stmt:
        if loop.thread_binding is None or loop.thread_binding.thread_tag != "blockIdx.x":
            return loop
        body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", tirx.const(1), loop.body)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, loop.thread_binding)

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, bounded)))
