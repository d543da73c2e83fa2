"""Gating on any GPU: a thread for each token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import Workload, get_operator
from tuner.schedules.device import Device
from tuner.schedules.common.gating import GatingTemplate
from tuner.schedules.knobs import Config, knob

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc


@dataclass(frozen=True)
class PortableGatingConfig(Config):
    threads: int = knob(32, 128)


class PortableGating(GatingTemplate[PortableGatingConfig]):
    name = "cuda.topk_gating"
    summary = "sm_80 or later: a thread for each token"
    targets = ("cuda",)
    last_resort = True
    config_type = PortableGatingConfig
    sources = (__name__, "tuner.schedules.toolchain.nvrtc", *GatingTemplate.shared_parts)
    packages = ("apache-tvm", "nvrtc")

    def applies(self, workload: Workload, device: Device) -> bool:
        return device.capability >= 80 and workload.shape["tokens"] < 2**31

    def trace(self, config: PortableGatingConfig, workload: Workload, device: Device) -> PrimFunc:
        from tvm import s_tir

        sch = s_tir.Schedule(get_operator(self.op).declare(workload))
        block, thread = sch.split(sch.get_loops(sch.get_sblock("token"))[0], [None, config.threads])
        sch.bind(block, "blockIdx.x")
        sch.bind(thread, "threadIdx.x")
        return sch.mod["main"]
