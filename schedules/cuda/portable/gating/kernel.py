"""Gating on any GPU, scheduled from the declaration."""

from tvm import s_tir, tirx

from tuner.ops import Workload, get_operator
from tuner.schedules.cuda.portable.gating.config import GatingConfig
from tuner.schedules.cuda.portable.threads import thread_each
from tuner.schedules.device import Device


def trace(config: GatingConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    sch = s_tir.Schedule(get_operator(workload.op).declare(workload))
    thread_each(sch, sch.get_loops(sch.get_sblock("token"))[0], config.threads)
    return sch.mod["main"]
