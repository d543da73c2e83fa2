"""Row quantisation on any GPU, scheduled from the declaration."""

from tvm import s_tir, tirx

from tuner.ops import Workload, get_operator
from tuner.ops.quantize_rows.options import QuantizeSpec
from tuner.schedules.cuda.portable.quantize_rows.config import QuantizeConfig
from tuner.schedules.cuda.portable.threads import spread
from tuner.schedules.device import Device


def trace(config: QuantizeConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    sch = s_tir.Schedule(get_operator(workload.op).declare(workload))
    sch.bind(sch.fuse(*sch.get_loops(sch.get_sblock("group"))), "blockIdx.x")
    computes = QuantizeSpec.of(workload).computes_scale
    if computes:
        sch.set_scope(sch.get_sblock("largest"), 0, "shared")
    for name in ("largest", "codes") if computes else ("codes",):
        (values,) = sch.get_loops(sch.get_sblock(name))
        spread(sch, values, config.threads_per_row)
    return sch.mod["main"]
