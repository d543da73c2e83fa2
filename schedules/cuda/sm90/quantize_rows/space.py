"""The space of row quantisation on Hopper, which reads x once and keeps each group in registers."""

from tuner.ops import Workload, get_operator
from tuner.schedules.common.quantize_rows import QuantizeTemplate, group_counts
from tuner.schedules.common.tiling import ceil_div, slowest
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.quantize_rows.config import VECTOR, QuantizeConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features


class HopperQuantizeRows(base.HopperTemplate[QuantizeConfig], QuantizeTemplate[QuantizeConfig]):
    name = "hopper.quantize_rows"
    summary = "K a multiple of 8: one pass, with vector loads and hardware rounding"
    needs = ("pdl", "fp8")

    def applies(self, workload: Workload, device: Device) -> bool:
        k = workload.shape["k"]
        fits = max(k, group_counts(workload)[0]) <= base.MAX_SIZE
        return super().applies(workload, device) and k % VECTOR == 0 and fits

    def flaw(self, config: QuantizeConfig, workload: Workload, device: Device) -> str | None:
        if config.span < group_counts(workload)[1]:
            return "the threads do not cover a group"
        if config.threads * (config.vectors * VECTOR + 32) > 65536:
            return "the values do not fit in registers"
        return None

    def waste(self, config: QuantizeConfig, workload: Workload, device: Device) -> str | None:
        if config.span > 2 * VECTOR and config.span >= 2 * group_counts(workload)[1]:
            return "half of the loads lie beyond the group"
        return None

    def features(self, config: QuantizeConfig, workload: Workload, device: Device) -> Features:
        groups, size = group_counts(workload)
        blocks = ceil_div(groups * config.threads_per_row, config.threads)
        compute_us = ceil_div(blocks, device.units) * config.threads * config.vectors / 1200
        memory_us = get_operator(self.op).traffic(workload) / base.MEMORY_BYTES_PER_US
        return {
            "blocks_per_sm": blocks / device.units,
            "tile_waste": 1 - size / config.span,
            "estimate_us": base.launch_us(config.early_start) + slowest(compute_us, memory_us),
        }


TEMPLATES = [HopperQuantizeRows()]
