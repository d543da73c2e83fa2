"""The row reductions on any GPU, scheduled from the declaration."""

from tvm import s_tir
from tvm.tirx import PrimFunc

from tuner.ops import Workload, get_operator
from tuner.ops.norm.declaration import declare
from tuner.ops.norm.op import RowOperator
from tuner.schedules.common.norm import blocks_of
from tuner.schedules.cuda.portable.norm.config import RowsConfig
from tuner.schedules.cuda.portable.threads import spread
from tuner.schedules.device import Device


def trace(config: RowsConfig, workload: Workload, device: Device, online: bool = False) -> PrimFunc:
    op = get_operator(workload.op)
    if isinstance(op, RowOperator):
        # TVM cannot place barriers around a loop whose extent is in shared memory.
        declared = declare(op, workload, config.threads_per_row * online, skips=False)
    else:
        declared = op.declare(workload)
    sch = s_tir.Schedule(declared)
    row = sch.get_sblock("row")
    sch.bind(sch.get_loops(row)[0], "blockIdx.x")
    blocks = dict(blocks_of(sch, row))
    # A row of any width cannot be kept on the chip, and recomputing a scalar beats a barrier.
    for name in [name for name in blocks if name.startswith(("keep", "number"))]:
        sch.compute_inline(blocks.pop(name))
    for name, block in blocks.items():
        if name.startswith(("reduce", "lane")):
            sch.set_scope(block, 0, "shared")
        for loop in sch.get_loops(block):
            spread(sch, loop, config.threads_per_row)
    return sch.mod["main"]
