"""The space of the quantised GEMV on Hopper: one launch, with int8 tensor cores."""

from __future__ import annotations

from collections.abc import Mapping

from tuner.ops import Operand, Workload, get_operator
from tuner.ops.quant_gemv.reference import format_of
from tuner.ops.weights.ggml.formats import PANEL
from tuner.schedules.common.quant_gemv import QuantTemplate
from tuner.schedules.common.tiling import ceil_div, oversized, slowest
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.base import HopperTemplate
from tuner.schedules.cuda.sm90.quant_gemv.config import TILE_K, HopperQuantConfig
from tuner.schedules.device import Device


class HopperQuantGemv(HopperTemplate[HopperQuantConfig], QuantTemplate[HopperQuantConfig]):
    name, op = "hopper.quant_gemv", "quant_gemv"
    summary = "bulk copies of w, x rounded in registers, and int8 mma, in one launch"
    needs = ("pdl", "tma")
    config_type = HopperQuantConfig

    def applies(self, workload: Workload, device: Device) -> bool:
        m, n, k = workload.shape.values()
        return (
            super().applies(workload, device)
            and max(m * ceil_div(n, PANEL), n, k) <= base.MAX_SIZE // 2
        )

    def flaw(self, config: HopperQuantConfig, workload: Workload, device: Device) -> str | None:
        if config.shared_bytes(format_of(workload)) > device.shared_bytes:
            return "the rings do not fit in shared memory"
        if config.registers > 2048 // config.warps:
            return "the sums and the codes do not fit in registers"
        return None

    def waste(self, config: HopperQuantConfig, workload: Workload, device: Device) -> str | None:
        m, _, k = workload.shape.values()
        k_tiles = ceil_div(k, TILE_K)
        if config.tile_m != min(1 << (m - 1).bit_length(), 16):
            return "the tile is not the smallest that covers M"
        if config.warps > 2 and oversized(config.warps, config.warps // 2, k_tiles):
            return "half of the warps have no work"
        if config.stages > ceil_div(k_tiles, config.warps):
            return "a warp has more stages than trips"
        return None

    def features(
        self, config: HopperQuantConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        (m, n, k), format = workload.shape.values(), format_of(workload)
        blocks = ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n)
        resident = min(
            device.shared_bytes // config.shared_bytes(format),
            2048 // (config.warps * config.registers),
        )
        waves, k_tiles = (
            ceil_div(blocks, device.units * resident),
            ceil_div(k, TILE_K * config.warps),
        )
        # Of a warp's trip: rounding x, decoding, and a float for each product of a group.
        instructions = 70 * config.tile_m + config.tile_n * (
            4 + 2.5 * config.tile_m * 32 / min(format.group, 32)
        )
        issue = ceil_div(blocks, device.units) * config.warps * k_tiles * instructions / 4
        alone = waves * (
            ceil_div(k_tiles, config.stages) * base.LOAD_CYCLES + k_tiles * 3 * instructions
        )
        memory_us = get_operator(self.op).traffic(workload) / base.MEMORY_BYTES_PER_US
        in_flight = config.warps * config.stages * config.stage_bytes(format)
        return {
            "waves": waves,
            "blocks_per_sm": blocks / device.units,
            "bytes_in_flight": min(blocks, device.units * resident) * in_flight,
            "estimate_us": base.launch_us(config.early_start)
            + slowest(issue / base.CYCLES_PER_US, alone / base.CYCLES_PER_US, memory_us),
        }

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        aligned = misalignment == 0 or operand.name == "y"
        return aligned and super().takes_layout(operand, strides, misalignment)


TEMPLATES = [HopperQuantGemv()]
