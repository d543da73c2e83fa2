"""The space of the Hopper GEMM for a handful of rows, which streams w straight into registers."""

from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import mnk, spec_of
from tuner.schedules.common.tiling import ceil_div, slowest
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.gemm.base import HopperGemmTemplate
from tuner.schedules.cuda.sm90.gemm.gemv.config import LOAD_BYTES, GemvConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features

MOST_ROWS = 16  # that the search tries it for; each further tile_m reads all of w again


class HopperGemv(HopperGemmTemplate[GemvConfig]):
    name = "hopper.gemv"
    summary = "up to 16 rows: w streams into registers, with no pipeline and no cluster"
    needs, takes_norms = ("mma",), True

    def applies(self, workload: Workload, device: Device) -> bool:
        spec = spec_of(workload)
        is_plain = spec.x_dtype not in ("fp32", "fp4") and not spec.blocked
        if spec.norm and spec.x_dtype != "bf16":  # x times its gain could overflow fp16
            return False
        return super().applies(workload, device) and is_plain

    def flaw(self, config: GemvConfig, workload: Workload, device: Device) -> str | None:
        gains = 4 * config.loads * bool(spec_of(workload).norm)
        if config.registers + gains > min(65536 // (32 * config.warps), 200):
            return "the loads in flight do not fit in registers"
        return super().flaw(config, workload, device)

    def waste(self, config: GemvConfig, workload: Workload, device: Device) -> str | None:
        m, _, k = mnk(workload)
        if m > MOST_ROWS or config.tile_m != (8 if m <= 8 else 16):
            return "the tile is not the smallest that covers M"
        span, row = config.warps * config.loads * LOAD_BYTES, k * DTYPES[workload.dtype].itemsize
        if span > 4 * LOAD_BYTES and span >= 2 * row:
            return "half of the loads lie beyond K"
        return None

    def features(self, config: GemvConfig, workload: Workload, device: Device) -> Features:
        m, n, k = mnk(workload)
        blocks = ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n)
        resident = min(65536 // (32 * config.warps * config.registers), 64 // config.warps)
        span = config.warps * config.loads * LOAD_BYTES
        k_tiles = ceil_div(k * DTYPES[workload.dtype].itemsize, span)
        waves = ceil_div(blocks, device.units * resident)
        memory_us = get_operator(self.op).traffic(workload) / base.MEMORY_BYTES_PER_US
        launch_us = base.launch_us(config.early_start) - 1  # it has no pipeline to fill
        busy_us = slowest(waves * (k_tiles * 0.7 + 0.2), memory_us * (1 + m / config.tile_n / 8))
        return {
            "waves": waves,
            "blocks_per_sm": blocks / device.units,
            "resident_blocks": resident,
            "bytes_in_flight": min(blocks, device.units * resident) * span * config.tile_n,
            "estimate_us": launch_us + busy_us,
        }


TEMPLATES = [HopperGemv()]
