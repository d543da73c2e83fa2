"""Gating on a CPU. LLVM vectorises its rounds, which reduce integers."""

from tuner.ops import Workload, get_operator
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.cpu.gating.config import GatingConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features


class CpuGating(CpuTemplate[GatingConfig]):
    name, op = "cpu.topk_gating", "topk_gating"
    summary = "k rounds of vectorised maxima for each token"

    def features(self, config: GatingConfig, workload: Workload, device: Device) -> Features:
        alone_us = get_operator(self.op).flops(workload) / 8000
        threads = min(device.units, workload.shape["tokens"])
        return {"estimate_us": 1 + (1.5 + alone_us / threads if config.parallel else alone_us)}


TEMPLATES = [CpuGating()]
