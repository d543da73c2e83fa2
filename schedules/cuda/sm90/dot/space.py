"""The space of the dot product on Hopper."""

from tuner.ops import Operand, Workload, get_operator
from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.common.tiling import ceil_div, slowest
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.dot.config import DotConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features


def _iterations(config: DotConfig, workload: Workload) -> float:
    in_flight = config.blocks * config.threads * config.vectors
    return get_operator("dot").traffic(workload) / 32 / in_flight


class HopperDot(base.HopperTemplate[DotConfig]):
    op, name = "dot", "hopper.dot"
    summary = "a multiple of 16 bytes: each block's sum, and then theirs in a fixed order"

    def applies(self, workload: Workload, device: Device) -> bool:
        n = workload.shape["n"]
        is_whole = n * DTYPES[workload.dtype].itemsize % 16 == 0
        return super().applies(workload, device) and is_whole and n <= base.MAX_SIZE

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        return operand.name == "out" or super().takes_layout(operand, strides, misalignment)

    def waste(self, config: DotConfig, workload: Workload, device: Device) -> str | None:
        in_flight = config.blocks * config.threads * config.vectors
        if _iterations(config, workload) <= 0.5 and in_flight > 128:
            return "half of the loads lie beyond the end"
        return None

    def features(self, config: DotConfig, workload: Workload, device: Device) -> Features:
        waves = ceil_div(config.blocks * config.threads, device.units * 2048)
        traffic, busy = get_operator(self.op).traffic(workload), min(config.blocks, device.units)
        rate = min(base.MEMORY_BYTES_PER_US, busy * base.L2_BYTES_PER_CYCLE * base.CYCLES_PER_US)
        launches = base.launch_us(config.early_start) - 1 + 1.2 * (config.blocks > 1)
        latency_us = waves * _iterations(config, workload) * 0.6
        return {"estimate_us": launches + slowest(latency_us, traffic / rate)}

    def scratch_bytes(self, config: DotConfig, workload: Workload, device: Device) -> int | None:
        return 4 * config.blocks if config.blocks > 1 else None


TEMPLATES = [HopperDot()]
