"""Row quantisation on a CPU: threads share the groups, and LLVM vectorises the loops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import Workload, get_operator
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.quantize_rows import QuantizeTemplate

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc


@dataclass(frozen=True)
class CpuQuantizeConfig(Config):
    parallel: str = knob("none", "rows", "groups")  # what the threads divide between them


class CpuQuantizeRows(QuantizeTemplate[CpuQuantizeConfig]):
    name = "cpu.quantize_rows"
    summary = "two passes over each group, while it is in cache"
    targets = ("cpu",)
    config_type = CpuQuantizeConfig
    sources = (__name__, "tuner.schedules.toolchain.linker", *QuantizeTemplate.shared_parts)
    packages = ("apache-tvm",)

    def waste(self, config: CpuQuantizeConfig, workload: Workload, device: Device) -> str | None:
        if config.parallel == "groups" and "group_size" not in workload.options:
            return "each row is one group"
        return None

    def trace(self, config: CpuQuantizeConfig, workload: Workload, device: Device) -> PrimFunc:
        from tvm import s_tir

        sch = s_tir.Schedule(get_operator(self.op).declare(workload))
        rows, groups = sch.get_loops(sch.get_sblock("group"))
        if config.parallel != "none":
            sch.parallel(rows if config.parallel == "rows" else sch.fuse(rows, groups))
        return sch.mod["main"]
