"""The elementwise operators on any GPU, scheduled from the declaration."""

from tvm import s_tir, tirx

from tuner.ops import Workload, get_operator
from tuner.schedules.cuda.portable.elementwise.config import ElementwiseConfig
from tuner.schedules.device import Device


def trace(config: ElementwiseConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    sch = s_tir.Schedule(get_operator(workload.op).declare(workload))
    *rows, columns = sch.get_loops(sch.get_sblock("map"))
    block, step, thread = sch.split(columns, [None, config.values, config.threads])
    sch.reorder(thread, step)
    sch.bind(sch.fuse(*rows, block), "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.unroll(step)
    return sch.mod["main"]
