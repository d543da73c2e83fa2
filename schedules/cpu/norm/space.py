"""Row reductions on a CPU: each pass is vectorised along a row, which stays in cache."""

from tuner.ops import Workload, get_operator, operators_of
from tuner.ops.dot.op import Dot
from tuner.ops.norm.op import RowOperator
from tuner.schedules.common.tiling import extents
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.cpu.norm.config import RowsConfig
from tuner.schedules.device import Device, vector_lanes
from tuner.schedules.template import FamilyTemplate, Features


class CpuRows(CpuTemplate[RowsConfig], FamilyTemplate[RowsConfig]):
    summary = "vectorised passes over each row, while it is in cache"

    def waste(self, config: RowsConfig, workload: Workload, device: Device) -> str | None:
        if config.parallel and device.units == 1:
            return "there is one thread"
        if config.prefetch and extents(workload)[0] == 1:
            return "there is no next row"
        if config.vectors > 1 and config.vectors * vector_lanes(device) > extents(workload)[1]:
            return "the row is too short for any of it to be vectorised"
        return None

    def features(self, config: RowsConfig, workload: Workload, device: Device) -> Features:
        (rows, width), op = extents(workload), get_operator(self.op)
        span = config.vectors * vector_lanes(device)
        tail = width % span / width  # is not vectorised
        arithmetic = op.flops(workload) * (tail + 1 / vector_lanes(device)) / 4000
        alone_us = arithmetic * (1 + 1 / config.vectors) + rows * span / 500
        parts = device.units if len(workload.shape) == 1 else min(device.units, rows)
        return {"estimate_us": 1 + (1.5 + alone_us / parts if config.parallel else alone_us)}

    def variant(self, workload: Workload, device: Device) -> dict[str, object]:
        return {**super().variant(workload, device), "threads": device.units}


TEMPLATES = [CpuRows(op.name) for op in operators_of(RowOperator, Dot)]
