"""The dot product on a CPU, scheduled from the declaration."""

from tvm import s_tir, tirx

from tuner.ops import Workload, get_operator
from tuner.schedules.common import edges
from tuner.schedules.cpu.simd.reduction import vectorise_reduction
from tuner.schedules.device import Device, vector_lanes
from tuner.schedules.generic.cpu.config import RowsConfig


def trace(config: RowsConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    sch = s_tir.Schedule(get_operator(workload.op).declare(workload))
    span, parts = config.vectors * vector_lanes(device), device.units if config.parallel else 1
    vectorise_reduction(sch, sch.get_sblock("reduce0"), span, parts)
    return edges.split_edges(sch.mod["main"])
