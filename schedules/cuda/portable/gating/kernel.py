"""Gating on any GPU, scheduled from the declaration."""

from tvm import s_tir, tirx

from tuner.ops import Workload, get_operator
from tuner.schedules.cuda.portable.gating.config import PortableGatingConfig
from tuner.schedules.device import Device


def trace(config: PortableGatingConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    sch = s_tir.Schedule(get_operator(workload.op).declare(workload))
    block, thread = sch.split(sch.get_loops(sch.get_sblock("token"))[0], [None, config.threads])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    return sch.mod["main"]
