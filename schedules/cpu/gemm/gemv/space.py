"""The CPU GEMM for a handful of rows, which reads w once and in place."""

from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import mnk, spec_of
from tuner.schedules.common.gemm import splits_pairs
from tuner.schedules.common.tiling import ceil_div, oversized, slowest
from tuner.schedules.cpu.gemm.base import CpuGemmTemplate, memory_us
from tuner.schedules.cpu.gemm.gemv.config import GemvConfig
from tuner.schedules.device import Device, vector_lanes, vector_registers
from tuner.schedules.template import Features

MOST_ROWS = 16  # that the search tries it for


class CpuGemv(CpuGemmTemplate[GemvConfig]):
    name = "cpu.gemv"
    summary = "up to 16 rows: vectors run along K, and nothing is packed"

    def applies(self, workload: Workload, device: Device) -> bool:
        spec = spec_of(workload)
        plain = not (spec.packed or spec.blocked or spec.x_dtype == "fp4")
        return super().applies(workload, device) and plain

    def flaw(self, config: GemvConfig, workload: Workload, device: Device) -> str | None:
        return splits_pairs(workload, config.tile_n)

    def waste(self, config: GemvConfig, workload: Workload, device: Device) -> str | None:
        m, acc_count = mnk(workload)[0], config.tile_m * config.tile_n * config.vectors
        if m > MOST_ROWS or oversized(config.tile_m, config.tile_m // 2, m):
            return "the tile does not suit M"
        if not 4 <= acc_count <= vector_registers(device) // 2:
            return "too few accumulators wait for each other, and too many spill"
        return None

    def features(self, config: GemvConfig, workload: Workload, device: Device) -> Features:
        (m, n, k), lanes = mnk(workload), vector_lanes(device)
        tiles = ceil_div(m, config.tile_m) * ceil_div(ceil_div(n, config.tile_n), device.units)
        loads = (config.tile_m + config.tile_n) * (1 + (DTYPES[workload.dtype].bits < 32))
        acc_count = config.tile_m * config.tile_n
        cycles = tiles * (k / lanes * (acc_count / 2 + loads) + 20 * acc_count)
        traffic_us = memory_us(get_operator(self.op).traffic(workload), device)
        traffic_us *= 1 + 0.2 * (not config.prefetch)
        return {"estimate_us": 2 + slowest(cycles / 3500, traffic_us)}


TEMPLATES = [CpuGemv()]
