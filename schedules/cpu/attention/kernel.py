"""Attention on a CPU, scheduled from the declaration."""

from typing import Any

from tvm import s_tir
from tvm.tirx import PrimFunc

from tuner.ops import Workload, get_operator
from tuner.ops.attention.declaration import declare
from tuner.ops.attention.tiling import Tiling
from tuner.ops.attention.variant import Variant
from tuner.schedules.common import polynomials
from tuner.schedules.cpu.attention.config import AttentionConfig
from tuner.schedules.device import Device, vector_lanes


def trace(config: AttentionConfig, workload: Workload, device: Device, tiling: Tiling) -> PrimFunc:
    sch = s_tir.Schedule(declare(get_operator(workload.op), workload, tiling))
    lanes = vector_lanes(device)
    sch.parallel(sch.get_loops(sch.get_sblock("worker"))[0])

    def in_registers(row: Any) -> None:
        register, lane = sch.split(row, [None, lanes])
        sch.unroll(register)
        sch.vectorize(lane)

    modifies = ["modify"] * Variant.of(workload).changes_scores
    for name in ("clear_acc", "weigh", *modifies, *["factors"] * (not tiling.full_row)):
        in_registers(sch.get_loops(sch.get_sblock(name))[-1])
    for name in ("largest", "total", "multiply", "pv"):
        block, store = sch.get_sblock(name), sch.get_sblock(f"{name}_store")
        tile, *down, row, r = sch.get_loops(block)
        if down:
            tile, *down = sch.split(down[0], [None, tiling.tile_dim])
        sch.reorder(r, *down, row)
        sch.reverse_compute_at(store, tile, preserve_unit_loops=True)
        for *others, last in ((*down, row), sch.get_loops(store)[-1 - len(down) :]):
            for loop in others:
                sch.unroll(loop)
            in_registers(last)
        sch.decompose_reduction(block, r)
    return polynomials.expanded(sch.mod["main"])
