"""Writing to a paged cache on a CPU. LLVM vectorises each row."""

from typing import Any

from tvm.script import tirx as T
from tvm.tirx import PrimFunc

from tuner.ops import Workload, get_operator
from tuner.ops.append_kv.declaration import Loops, declare
from tuner.schedules.cpu.append_kv.config import AppendConfig
from tuner.schedules.device import Device


class _Parallel(Loops):
    def rows(self, count: Any, tensors: object) -> Any:
        return T.parallel(count)


def trace(config: AppendConfig, workload: Workload, device: Device) -> PrimFunc:
    return declare(get_operator(workload.op), workload, _Parallel() if config.parallel else None)
