"""The space of the CPU GEMM that decodes low-bit blocks in registers."""

from tuner.ops import Workload, get_operator
from tuner.ops.gemm.options import mnk, spec_of
from tuner.schedules.common.tiling import ceil_div, oversized, slowest
from tuner.schedules.cpu.gemm.base import CpuGemmTemplate, memory_us
from tuner.schedules.cpu.gemm.lowbit.config import LANES, LowBitConfig
from tuner.schedules.device import Device, vector_lanes, vector_registers
from tuner.schedules.template import Features


class CpuLowBitGemm(CpuGemmTemplate[LowBitConfig]):
    name = "cpu.lowbit_gemm"
    summary = "low-bit w: decoded in registers, with vectors along K"

    def applies(self, workload: Workload, device: Device) -> bool:
        return super().applies(workload, device) and bool(spec_of(workload).low_bit)

    def waste(self, config: LowBitConfig, workload: Workload, device: Device) -> str | None:
        if oversized(config.tile_m, config.tile_m // 2, mnk(workload)[0]):
            return "half of the tile's rows are padding"
        if 2 * config.tile_m * LANES // vector_lanes(device) > vector_registers(device) // 2:
            return "the accumulators leave no registers for the codes"
        return None

    def features(self, config: LowBitConfig, workload: Workload, device: Device) -> Features:
        m, n, k = mnk(workload)
        waves = ceil_div(ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n), device.units)
        vectors = waves * config.tile_n * (k + 100) / vector_lanes(device)
        cycles = vectors * (7 + config.tile_m + 16 / config.tile_n) / 2
        traffic_us = memory_us(get_operator(self.op).traffic(workload), device)
        traffic_us *= 1 + 0.2 * (not config.prefetch)
        return {"waves": waves, "estimate_us": 3 + slowest(cycles / 3500, traffic_us)}


TEMPLATES = [CpuLowBitGemm()]
