"""An operator's loops on a CPU: vectors along each row, and rows shared by the threads."""

from typing import ClassVar

from tuner.ops import Workload
from tuner.ops.core.workload import format_pairs
from tuner.schedules.common.tiling import ceil_div
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.device import Device, vector_lanes
from tuner.schedules.generic.base import FusedTemplate
from tuner.schedules.generic.cpu.config import CHUNK, LoopsConfig
from tuner.schedules.template import Features


class CpuLoops(CpuTemplate[LoopsConfig], FusedTemplate[LoopsConfig]):
    # LLVM keeps only unshared arrays in registers.
    pass_config: ClassVar = {"tirx.disable_storage_rewrite": True}

    def waste(self, config: LoopsConfig, workload: Workload, device: Device) -> str | None:
        layout, works = config.layout, self.works(workload, config)
        if layout.parallel and device.units == 1:
            return "there is one thread"
        if layout.prefetch and works[0].rows == 1:
            return "there is no next row"
        if (first := next(c for c in self.config_type.space() if c.layout == layout)) != config:
            return f"it is the same as {format_pairs(first.to_json())}"
        is_short = layout.vectors * vector_lanes(device) > max(work.width for work in works)
        if is_short and layout.vectors > self.config_type.space()[0].layout.vectors:
            return "the rows are too short for so many vectors"
        return super().waste(config, workload, device)

    def features(self, config: LoopsConfig, workload: Workload, device: Device) -> Features:
        layout, works = config.layout, self.works(workload, config)
        lanes, total_us = vector_lanes(device), 1.0
        for work in works:
            tasks = work.rows * (1 if work.reductions else ceil_div(work.width, CHUNK))
            cycles = work.instructions / (lanes if work.width >= lanes else 1)
            alone_us = work.rows * (cycles * (0.5 + 0.5 / layout.vectors) + 30) / 3000
            total_us += 1.5 + alone_us / min(device.units, tasks) if layout.parallel else alone_us
        threads = device.units if layout.parallel else 1
        memory_us = self.operator.traffic(workload) / 2e4 / threads**0.7
        return {"kernels": len(works), "estimate_us": total_us + memory_us}
