"""Gating on a CPU. LLVM vectorises its rounds, which reduce integers."""

from __future__ import annotations

from collections.abc import Mapping

from tuner.ops import Workload, get_operator
from tuner.schedules.common.gating import GatingTemplate
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.cpu.gating.config import CpuGatingConfig
from tuner.schedules.device import Device


class CpuGating(CpuTemplate[CpuGatingConfig], GatingTemplate[CpuGatingConfig]):
    name = "cpu.topk_gating"
    summary = "k rounds of vectorised maxima for each token"
    config_type = CpuGatingConfig

    def features(
        self, config: CpuGatingConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        alone_us = get_operator(self.op).flops(workload) / 8000
        threads = min(device.units, workload.shape["tokens"])
        return {"estimate_us": 1 + (1.5 + alone_us / threads if config.parallel else alone_us)}


TEMPLATES = [CpuGating()]
