"""The elementwise operators on a CPU, scheduled from the declaration."""

from tvm import s_tir, tirx

from tuner.ops import Workload, get_operator
from tuner.schedules.common import edges, polynomials
from tuner.schedules.cpu.elementwise.config import ElementwiseConfig
from tuner.schedules.device import Device, vector_lanes


def trace(config: ElementwiseConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    sch = s_tir.Schedule(get_operator(workload.op).declare(workload))
    *rows, columns = sch.get_loops(sch.get_sblock("map"))
    span = config.vectors * vector_lanes(device)
    block, _, lane = sch.split(columns, [None, 1024 // span, span])
    if config.parallel:
        sch.parallel(sch.fuse(*rows, block))
    sch.vectorize(lane)
    edges.mark(sch, lane)
    return polynomials.expanded(edges.split_edges(sch.mod["main"]))
