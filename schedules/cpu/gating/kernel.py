"""Gating on a CPU, scheduled from the declaration."""

from tvm import s_tir, tirx

from tuner.ops import Workload, get_operator
from tuner.schedules.common import polynomials
from tuner.schedules.cpu.gating.config import GatingConfig
from tuner.schedules.device import Device


def trace(config: GatingConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    sch = s_tir.Schedule(get_operator(workload.op).declare(workload))
    if config.parallel:
        sch.parallel(sch.get_loops(sch.get_sblock("token"))[0])
    return polynomials.expanded(sch.mod["main"])
