"""The space of grouped products and experts on a CPU."""

import math

from tuner.ops import Workload, operators_of
from tuner.ops.moe.op import Experts, experts_hit
from tuner.ops.moe.options import ExpertsSpec
from tuner.schedules.common.tiling import ceil_div, oversized, slowest
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.cpu.experts.config import PANEL_ROWS, ExpertsConfig
from tuner.schedules.cpu.experts.scratch import arrays
from tuner.schedules.cpu.gemm.base import memory_us
from tuner.schedules.device import Device, vector_lanes, vector_registers
from tuner.schedules.template import Features


def _widths(workload: Workload) -> list[int]:
    """The columns of each of its results."""
    return [size for name, size in workload.sizes if name in ("n", "inner", "hidden")]


class CpuExperts(CpuTemplate[ExpertsConfig]):
    summary = "each thread has the same columns of every expert, and nothing is packed"
    pipeline = "stack"

    def __init__(self, operator: Experts) -> None:
        self.operator, self.op, self.name = operator, operator.name, f"cpu.{operator.name}"

    def flaw(self, config: ExpertsConfig, workload: Workload, device: Device) -> str | None:
        if (config.tile_m + 1) * config.tile_n + 1 > vector_registers(device):
            return "the accumulators, the weights and a value of x do not fit in registers"
        is_decoded = not ExpertsSpec.of(workload).plain
        if is_decoded and (PANEL_ROWS % config.tile_n or config.columns % PANEL_ROWS):
            return "the tiles and the tasks do not fit the panels that are decoded"
        return None

    def waste(self, config: ExpertsConfig, workload: Workload, device: Device) -> str | None:
        rows = workload.shape[self.operator.request_sizes[0]]
        if oversized(config.tile_m, config.tile_m // 2, rows):
            return "no expert has so many rows"
        if config.columns > 48 and config.columns >= 2 * max(_widths(workload)):
            return "a narrower task has all the columns too"
        return None

    def features(self, config: ExpertsConfig, workload: Workload, device: Device) -> Features:
        op, lanes, tile_n = self.operator, vector_lanes(device), config.tile_n
        each = op.rows(workload) / experts_hit(op.rows(workload), op.count(workload))
        tile_m, n = each / math.ceil(each / config.tile_m), _widths(workload)[0]
        busy = n / (ceil_div(ceil_div(n, config.columns), device.units) * config.columns)
        busy = min(busy, device.units)
        step = max(tile_m * tile_n + tile_n, tile_m + 2 * tile_n, 8) / 2 / (tile_m * tile_n)
        traffic_us = memory_us(op.traffic(workload), device) * (1 + 0.2 * (not config.prefetch))
        if "transposed" in workload.options:  # its rows are read in pieces, and its edges slowly
            traffic_us *= 1 + 100 / config.columns
            step *= 1 + (config.columns % (tile_n * lanes) > 0) * 60 / config.columns
        if not ExpertsSpec.of(workload).plain:
            step += 4 / each
        cycles = op.flops(workload) / 2 / lanes * step * (1 + 10 / config.columns) / busy
        traffic_us *= (device.units / busy) ** 0.7
        return {"rows": each, "estimate_us": 5 + slowest(cycles / 3500, traffic_us)}

    def scratch_bytes(self, config: ExpertsConfig, workload: Workload, device: Device) -> int:
        return 4 * sum(math.prod(shape) for _, shape in arrays(self.op, workload.shape).values())


TEMPLATES = [CpuExperts(op) for op in operators_of(Experts)]
