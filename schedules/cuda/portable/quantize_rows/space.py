"""Row quantisation on any GPU from sm_80 on: a block for each group, of any length."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import Workload, get_operator
from tuner.ops.quantize_rows.op import QuantizeSpec
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.quantize_rows import QuantizeTemplate, group_counts
from tuner.schedules.common.tiling import ceil_div, oversized

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc


@dataclass(frozen=True)
class PortableQuantizeConfig(Config):
    threads_per_row: int = knob(32, 64, 128, 256, 512, 1024)


class PortableQuantizeRows(QuantizeTemplate[PortableQuantizeConfig]):
    name = "cuda.quantize_rows"
    summary = "sm_80 or later, any shape: two passes over each group"
    targets = ("cuda",)
    config_type = PortableQuantizeConfig
    sources = (
        __name__,
        "tuner.schedules.cuda.portable.threads",
        "tuner.schedules.toolchain.nvrtc",
        *QuantizeTemplate.shared_parts,
    )
    packages = ("apache-tvm", "nvrtc")

    def applies(self, workload: Workload, device: Device) -> bool:
        return device.capability >= 80 and group_counts(workload)[0] < 2**31

    def waste(
        self, config: PortableQuantizeConfig, workload: Workload, device: Device
    ) -> str | None:
        threads = config.threads_per_row
        if threads > 32 and oversized(threads, threads // 2, group_counts(workload)[1]):
            return "half of the threads have no value"
        return None

    def features(
        self, config: PortableQuantizeConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        (groups, size), threads = group_counts(workload), config.threads_per_row
        waves = ceil_div(groups, device.units * min(2048 // threads, 32))
        return {"waves": waves, "estimate_us": 2 + waves * (1 + 0.3 * ceil_div(size, threads))}

    def trace(self, config: PortableQuantizeConfig, workload: Workload, device: Device) -> PrimFunc:
        from tvm import s_tir

        from tuner.schedules.cuda.portable.threads import spread

        sch = s_tir.Schedule(get_operator(self.op).declare(workload))
        sch.bind(sch.fuse(*sch.get_loops(sch.get_sblock("group"))), "blockIdx.x")
        computes = QuantizeSpec.of(workload).computes_scale
        if computes:
            sch.set_scope(sch.get_sblock("largest"), 0, "shared")
        for name in ("largest", "codes") if computes else ("codes",):
            (values,) = sch.get_loops(sch.get_sblock(name))
            spread(sch, values, config.threads_per_row)
        return sch.mod["main"]
