"""The row reductions on a CPU, scheduled from the declaration."""

from tvm import s_tir, tirx

from tuner.ops import Workload, get_operator
from tuner.schedules.common import edges, polynomials
from tuner.schedules.common.norm import blocks_of
from tuner.schedules.cpu.norm.config import RowsConfig
from tuner.schedules.cpu.simd import prefetch
from tuner.schedules.cpu.simd.reduction import vectorise_reduction
from tuner.schedules.device import Device, vector_lanes


def trace(config: RowsConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    sch = s_tir.Schedule(get_operator(workload.op).declare(workload))
    row, span = sch.get_sblock("row"), config.vectors * vector_lanes(device)
    lone = len(workload.shape) == 1
    for name, block in list(blocks_of(sch, row)):
        if name.startswith("reduce"):
            parts = device.units if config.parallel and lone else 1
            vectorise_reduction(sch, block, span, parts)
        elif name in ("add", "keep", "result"):
            step, lane = sch.split(sch.get_loops(block)[0], [None, span])
            sch.vectorize(lane)
            edges.mark(sch, lane)
            if name == "result" and config.prefetch:
                prefetch.mark(sch, step, span)
    if config.parallel and not lone:
        sch.parallel(sch.get_loops(row)[0])
    func = sch.mod["main"]
    func = prefetch.next_row(func, func.params[0], sch.get(row).iter_vars[0].var)
    return polynomials.expanded(edges.split_edges(func))
