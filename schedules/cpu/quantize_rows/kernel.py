"""Row quantisation on a CPU, scheduled from the declaration."""

from tvm import s_tir, tirx

from tuner.ops import Workload, get_operator
from tuner.schedules.cpu.quantize_rows.config import QuantizeConfig
from tuner.schedules.device import Device


def trace(config: QuantizeConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    sch = s_tir.Schedule(get_operator(workload.op).declare(workload))
    rows, groups = sch.get_loops(sch.get_sblock("group"))
    if config.parallel != "none":
        sch.parallel(rows if config.parallel == "rows" else sch.fuse(rows, groups))
    return sch.mod["main"]
