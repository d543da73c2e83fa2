"""The elementwise operators on a CPU: vectors along each row, in blocks that threads share."""

from tuner.ops import Workload, get_operator, operators_of
from tuner.ops.elementwise.op import Elementwise
from tuner.schedules.common.elementwise import ElementwiseTemplate
from tuner.schedules.common.tiling import ceil_div, extents
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.cpu.elementwise.config import ElementwiseConfig
from tuner.schedules.device import Device, vector_lanes
from tuner.schedules.template import Features


class CpuElementwise(CpuTemplate[ElementwiseConfig], ElementwiseTemplate[ElementwiseConfig]):
    summary = "vectorised, with polynomials for exp and erf"

    def waste(self, config: ElementwiseConfig, workload: Workload, device: Device) -> str | None:
        return "there is one thread" if config.parallel and device.units == 1 else None

    def features(self, config: ElementwiseConfig, workload: Workload, device: Device) -> Features:
        (rows, width), op = extents(workload), get_operator(self.op)
        span = config.vectors * vector_lanes(device)
        tail = width % span / width  # is not vectorised
        arithmetic = op.flops(workload) * (tail + 1 / vector_lanes(device)) / 4000
        alone_us = max(arithmetic * (1 + 0.5 / config.vectors), op.traffic(workload) / 4e4)
        threads = min(device.units, rows * ceil_div(width, span)) if config.parallel else 1
        return {"estimate_us": 1 + 1.5 * config.parallel + alone_us / threads}


TEMPLATES = [CpuElementwise(op.name) for op in operators_of(Elementwise)]
