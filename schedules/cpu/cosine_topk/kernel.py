"""Cosine top-k on a CPU, scheduled from the declaration."""

from tvm import s_tir
from tvm.tirx import PrimFunc

from tuner.ops import Workload, get_operator
from tuner.ops.cosine_topk.declaration import declare
from tuner.ops.cosine_topk.tiling import Tiling
from tuner.schedules.common import edges
from tuner.schedules.cpu.cosine_topk.config import CosineConfig
from tuner.schedules.cpu.simd import packing
from tuner.schedules.cpu.simd.reduction import vectorise_reduction
from tuner.schedules.device import Device, vector_lanes


def trace(config: CosineConfig, workload: Workload, device: Device, tiling: Tiling) -> PrimFunc:
    sch = s_tir.Schedule(declare(get_operator(workload.op), workload, tiling))
    lanes = vector_lanes(device)
    _multiply(sch, config, device)
    for side in ("queries", "vectors"):
        for total in ("largest", "squares"):
            vectorise_reduction(sch, sch.get_sblock(f"{side}_{total}"), lanes, 1)

    _, lane = sch.split(sch.get_loops(sch.get_sblock("distance"))[-1], [None, lanes])
    sch.vectorize(lane)
    least = sch.get_sblock("least")
    _, query, member = sch.get_loops(least)
    _, lane = sch.split(query, [None, lanes])
    sch.reorder(member, lane)
    sch.unroll(member)
    sch.vectorize(lane)
    sch.decompose_reduction(least, member)

    for stage in ("queries", "vectors", *["multiply"] * tiling.stores_scores, "search", "merge"):
        sch.parallel(sch.fuse(*sch.get_loops(sch.get_sblock(stage))))
    return edges.split_edges(sch.mod["main"])


def _multiply(sch: s_tir.Schedule, config: CosineConfig, device: Device) -> None:
    """Schedule the product as a register tile, normalising `tile_dim` columns at a time."""
    product, lanes = sch.get_sblock("product"), vector_lanes(device)
    queries, vectors = sch.get_sblock("unit_queries"), sch.get_sblock("unit_vectors")
    j, i, r = sch.get_loops(product)
    row_tile, row = sch.split(j, [None, config.rows(device)])
    panel, register, lane = sch.split(i, [None, config.registers, lanes])
    r_block, r_step = sch.split(r, [None, config.tile_dim])
    sch.reorder(r_block, panel, row_tile, r_step, row, register, lane)
    sch.compute_at(queries, r_block, preserve_unit_loops=True)
    sch.compute_at(vectors, r_block, preserve_unit_loops=True)
    packing.pack_panels(sch, queries, config.registers * lanes, lanes)
    packing.pack_rows(sch, vectors, lanes)
    sch.unroll(row)
    sch.unroll(register)
    sch.vectorize(lane)
    sch.decompose_reduction(product, r_block)
