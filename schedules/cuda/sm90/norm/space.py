"""The space of the row operators on Hopper, which read a row once and keep it in registers."""

from tuner.ops import Workload, get_operator, operators_of
from tuner.ops.norm.op import RowOperator
from tuner.schedules.common.tiling import ceil_div, extents, slowest
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.aligned_rows import VectorRows
from tuner.schedules.cuda.sm90.norm.config import RowsConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features


class HopperRows(VectorRows[RowsConfig]):
    summary = "to 262,144 wide: one read, into the registers of up to eight blocks"
    needs = ("pdl", "cluster")

    def flaw(self, config: RowsConfig, workload: Workload, device: Device) -> str | None:
        if config.span(workload.dtype) < extents(workload)[1]:
            return "the threads do not cover a row"
        if config.threads * (config.values(workload.dtype) + 32) > 65536:
            return "the values do not fit in registers"
        if config.cluster > 1 and config.threads_per_row < config.threads:
            return "a cluster's blocks each hold a part of one row"
        return None

    def waste(self, config: RowsConfig, workload: Workload, device: Device) -> str | None:
        least = config.threads_per_row * config.vectors * config.cluster == 4
        if config.span(workload.dtype) >= 2 * extents(workload)[1] and not least:
            return "half of the loads lie beyond the row"
        return None

    def features(self, config: RowsConfig, workload: Workload, device: Device) -> Features:
        (rows, width), op = extents(workload), get_operator(self.op)
        values = config.values(workload.dtype)
        blocks = ceil_div(rows * config.threads_per_row, config.threads) * config.cluster
        per_sm = ceil_div(blocks, base.usable_sms(device.units, config.cluster))
        resident = min(65536 // (config.threads * (values + 32)), 2048 // config.threads)
        cycles = per_sm * config.threads * (values * op.flops(workload) / (rows * width) + 60) / 128
        latency_us = ceil_div(per_sm, resident) * (1 + 0.7 * (config.cluster > 1))
        memory_us = op.traffic(workload) / base.MEMORY_BYTES_PER_US
        busy_us = slowest(cycles / base.CYCLES_PER_US, latency_us, memory_us)
        return {
            "blocks_per_sm": per_sm,
            "resident_blocks": resident,
            "tile_waste": 1 - width / config.span(workload.dtype),
            "estimate_us": base.launch_us(config.early_start) - 1 + busy_us,
        }


TEMPLATES = [HopperRows(op.name) for op in operators_of(RowOperator)]
