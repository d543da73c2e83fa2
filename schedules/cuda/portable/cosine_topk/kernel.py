"""Cosine top-k on any GPU, scheduled from the declaration. Each stage is a launch."""

from tvm import s_tir
from tvm.tirx import PrimFunc

from tuner.ops import Workload, get_operator
from tuner.ops.cosine_topk.declaration import declare
from tuner.ops.cosine_topk.tiling import Tiling
from tuner.schedules.cuda.portable.cosine_topk.config import CosineConfig
from tuner.schedules.cuda.portable.threads import spread, thread_each
from tuner.schedules.device import Device

_SIDE = 4  # of a thread's square of accumulators


def trace(config: CosineConfig, workload: Workload, device: Device, tiling: Tiling) -> PrimFunc:
    sch = s_tir.Schedule(declare(get_operator(workload.op), workload, tiling))
    threads = tiling.tile_queries * tiling.tile_vectors // _SIDE**2
    for side in ("queries", "vectors"):
        for step in ("largest", "squares", "factors"):
            block = sch.get_sblock(f"{side}_{step}")
            if step != "factors":
                sch.set_scope(block, 0, "shared")
            spread(sch, sch.fuse(*sch.get_loops(block)), 32)
    _multiply(sch, tiling, threads)

    least = sch.get_sblock("least")
    sch.set_scope(least, 0, "shared")
    spread(sch, sch.fuse(*sch.get_loops(least)[:2]), threads)
    spread(sch, sch.fuse(*sch.get_loops(sch.get_sblock("select"))), threads)
    for stage in ("queries", "vectors", *["multiply"] * tiling.stores_scores, "search"):
        sch.bind(sch.fuse(*sch.get_loops(sch.get_sblock(stage))), "blockIdx.x")
    thread_each(sch, sch.get_loops(sch.get_sblock("merge"))[0], 32)
    return sch.mod["main"]


def _multiply(sch: s_tir.Schedule, tiling: Tiling, threads: int) -> None:
    product, distance = sch.get_sblock("product"), sch.get_sblock("distance")
    j, i, r = sch.get_loops(product)
    j_thread, j_in = sch.split(j, [None, _SIDE])
    i_thread, i_in = sch.split(i, [None, _SIDE])
    r_block, r_in = sch.split(r, [None, tiling.tile_dim])
    sch.reorder(j_thread, i_thread, r_block, r_in, j_in, i_in)
    thread = sch.fuse(j_thread, i_thread)
    sch.bind(thread, "threadIdx.x")
    sch.set_scope(product, 0, "local")
    if not tiling.stores_scores:
        sch.set_scope(distance, 0, "shared")
    sch.reverse_compute_at(distance, thread)
    for units in map(sch.get_sblock, ("unit_queries", "unit_vectors")):
        sch.set_scope(units, 0, "shared")
        sch.compute_at(units, r_block)
        spread(sch, sch.fuse(*sch.get_loops(units)[-2:]), threads)
        # Transposed, so that a thread's values for one step lie side by side.
        sch.transform_layout(units, ("write", 0), lambda row, r: (r, row))
        sch.storage_align(units, 0, axis=0, factor=8, offset=4)
    for loop in (r_in, j_in, i_in, *sch.get_loops(distance)[-2:]):
        sch.unroll(loop)
    sch.decompose_reduction(product, r_block)
