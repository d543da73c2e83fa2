"""Gating on a CPU. LLVM vectorises its rounds, which reduce integers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import Workload, get_operator
from tuner.schedules.device import Device
from tuner.schedules.common.gating import GatingTemplate
from tuner.schedules.knobs import Config, knob

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc


@dataclass(frozen=True)
class CpuGatingConfig(Config):
    parallel: bool = knob(False, True)


class CpuGating(GatingTemplate[CpuGatingConfig]):
    name = "cpu.topk_gating"
    summary = "k rounds of vectorised maxima for each token"
    targets = ("cpu",)
    config_type = CpuGatingConfig
    sources = (
        __name__,
        "tuner.schedules.cpu.simd.polynomials",
        "tuner.schedules.toolchain.linker",
        *GatingTemplate.shared_parts,
    )
    packages = ("apache-tvm",)

    def features(
        self, config: CpuGatingConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        alone_us = get_operator(self.op).flops(workload) / 8000
        threads = min(device.units, workload.shape["tokens"])
        return {"estimate_us": 1 + (1.5 + alone_us / threads if config.parallel else alone_us)}

    def trace(self, config: CpuGatingConfig, workload: Workload, device: Device) -> PrimFunc:
        from tvm import s_tir

        from tuner.schedules.cpu.simd import polynomials as elementary

        sch = s_tir.Schedule(get_operator(self.op).declare(workload))
        if config.parallel:
            sch.parallel(sch.get_loops(sch.get_sblock("token"))[0])
        return elementary.expanded(sch.mod["main"])
