"""The space of the quantised GEMV from sm_80 on: one launch, with int8 tensor cores."""

from tuner.ops import Operand, Workload, get_operator
from tuner.ops.quant_gemv.reference import format_of
from tuner.ops.weights.ggml.formats import PANEL
from tuner.schedules.common.tiling import ceil_div, half_padding, slowest
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.quant_gemv.config import TILE_K, QuantConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features


class HopperQuantGemv(base.HopperTemplate[QuantConfig]):
    name, op = "hopper.quant_gemv", "quant_gemv"
    summary = "asynchronous copies of w, x rounded in registers, and int8 mma, in one launch"

    def applies(self, workload: Workload, device: Device) -> bool:
        m, n, k = workload.shape.values()
        fits = max(m * ceil_div(n, PANEL), n, k) <= base.MAX_SIZE // 2
        return super().applies(workload, device) and fits

    def flaw(self, config: QuantConfig, workload: Workload, device: Device) -> str | None:
        if config.shared_bytes(format_of(workload)) > device.shared_bytes:
            return "the stages do not fit in shared memory"
        if config.registers > 2048 // config.warps:
            return "the accumulators and the codes do not fit in registers"
        return super().flaw(config, workload, device)

    def waste(self, config: QuantConfig, workload: Workload, device: Device) -> str | None:
        m, _, k = workload.shape.values()
        k_tiles = ceil_div(k, TILE_K)
        if config.evict_w and not device.has("tma"):
            return "only bulk copies carry the hint"
        if config.tile_m != min(1 << (m - 1).bit_length(), 16):
            return "the tile is not the smallest that covers M"
        if half_padding(config.warps, k_tiles, 2):
            return "half of the warps have no work"
        if config.stages > ceil_div(k_tiles, config.warps):
            return "a warp has more stages than k-tiles"
        return None

    def features(self, config: QuantConfig, workload: Workload, device: Device) -> Features:
        (m, n, k), format = workload.shape.values(), format_of(workload)
        blocks = ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n)
        by_memory = device.shared_bytes // config.shared_bytes(format)
        resident = min(by_memory, 2048 // (config.warps * config.registers))
        waves = ceil_div(blocks, device.units * resident)
        k_tiles = ceil_div(k, TILE_K * config.warps)
        # For each k-tile, a warp quantises x, decodes w, and scales each group's product.
        per_row = 4 + 2.5 * config.tile_m * 32 / min(format.group, 32)
        instructions = 70 * config.tile_m + config.tile_n * per_row
        issue = ceil_div(blocks, device.units) * config.warps * k_tiles * instructions / 4
        latency = ceil_div(k_tiles, config.stages) * base.LOAD_CYCLES
        alone = waves * (latency + k_tiles * 3 * instructions)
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
        return super().takes_layout(operand, strides, 0 if operand.name == "y" else misalignment)


TEMPLATES = [HopperQuantGemv()]
