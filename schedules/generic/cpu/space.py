"""A declared operator's loops on a CPU: vectors along each row, and rows shared by the threads."""

from typing import ClassVar

from tuner.ops import Workload
from tuner.schedules.common.tiling import ceil_div
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.device import Device, vector_lanes
from tuner.schedules.generic.base import FusedTemplate
from tuner.schedules.generic.costs import work_of
from tuner.schedules.generic.cpu.config import CHUNK, LoopsConfig
from tuner.schedules.template import Features


class CpuLoops(CpuTemplate[LoopsConfig], FusedTemplate[LoopsConfig]):
    pass_config: ClassVar = {
        "tirx.disable_storage_rewrite": True
    }  # LLVM keeps only unshared arrays in registers

    def waste(self, config: LoopsConfig, workload: Workload, device: Device) -> str | None:
        if config.parallel and device.units == 1:
            return "there is one thread"
        return super().waste(config, workload, device)

    def features(self, config: LoopsConfig, workload: Workload, device: Device) -> Features:
        kernels, lanes, total_us = self.kernels(config, workload), vector_lanes(device), 1.0
        for kernel in kernels:
            work = work_of(kernel, workload.shape)
            tasks = work.rows * (ceil_div(work.width, CHUNK) if kernel.is_map else 1)
            cycles = work.instructions / (lanes if work.width >= lanes else 1)
            alone_us = work.rows * (cycles * (0.5 + 0.5 / config.vectors) + 30) / 3000
            total_us += 1.5 + alone_us / min(device.units, tasks) if config.parallel else alone_us
        threads = device.units if config.parallel else 1
        memory_us = self.operator.traffic(workload) / 2e4 / threads**0.7
        return {"kernels": len(kernels), "estimate_us": total_us + memory_us}
