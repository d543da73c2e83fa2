"""The space of the quantised GEMV on Hopper: one launch, with int8 tensor cores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import Operand, Workload, get_operator
from tuner.ops.quant_gemv.op import format_of
from tuner.ops.weights.ggml.formats import PANEL, Format
from tuner.schedules.device import Device
from tuner.schedules.cuda.sm90.gemm import base
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.quant_gemv import QuantTemplate
from tuner.schedules.common.tiling import ceil_div, oversized, slowest

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc

TRIP = 256  # columns of a stage


@dataclass(frozen=True)
class HopperQuantConfig(Config):
    tile_m: int = knob(1, 2, 4, 8, 16)
    tile_n: int = knob(32, 64)  # rows of w for one block
    warps: int = knob(2, 4, 8, 16)  # they take turns along K, each with a ring of its own
    stages: int = knob(1, 2, 3, 4)
    evict_w: bool = knob(False, True)  # w is the first to leave L2
    early_start: bool = knob(False, True)  # programmatic dependent launch

    def stage_bytes(self, format: Format) -> int:
        return self.tile_n * TRIP // format.step * format.words * 4

    def shared_bytes(self, format: Format) -> int:
        ring = self.stages * (self.stage_bytes(format) + 8)
        return self.warps * (ring + self.tile_m * (self.tile_n + 4) * 4) + 32

    @property
    def least_blocks(self) -> int:
        """That an SM's registers must hold. The smallest tile needs only 80 of them for a lane."""
        return max(24 // self.warps, 1) if (self.tile_m, self.tile_n) == (1, 32) else 1

    @property
    def registers(self) -> int:
        """About the most that ptxas takes."""
        return 80 if self.least_blocks > 1 else 76 + self.tile_n + self.tile_m


class HopperQuantGemv(QuantTemplate[HopperQuantConfig]):
    name, op = "hopper.quant_gemv", "quant_gemv"
    summary = "sm_90: bulk copies of w, x rounded in registers, and int8 mma, in one launch"
    targets, pipeline, packages = ("cuda",), "tirx", ("apache-tvm", "nvrtc")
    config_type = HopperQuantConfig
    sources = (
        __name__,
        *(
            f"tuner.schedules.cuda.sm90.{name}"
            for name in ("quant_gemv_kernel", "quant_mma", "ring", "team", "tma", "warp_list")
        ),
        *QuantTemplate.shared_parts,
        *base.HopperTemplate.shared_parts,
    )

    def applies(self, workload: Workload, device: Device) -> bool:
        m, n, k = workload.shape.values()
        return device.capability == 90 and max(m * ceil_div(n, PANEL), n, k) <= base.MAX_SIZE // 2

    def flaw(self, config: HopperQuantConfig, workload: Workload, device: Device) -> str | None:
        if config.shared_bytes(format_of(workload)) > base.SHARED_BYTES:
            return "the rings do not fit in shared memory"
        if config.registers > 2048 // config.warps:
            return "the sums and the codes do not fit in registers"
        return None

    def waste(self, config: HopperQuantConfig, workload: Workload, device: Device) -> str | None:
        m, _, k = workload.shape.values()
        trips = ceil_div(k, TRIP)
        if config.tile_m != min(1 << (m - 1).bit_length(), 16):
            return "the tile is not the smallest that covers M"
        if config.warps > 2 and oversized(config.warps, config.warps // 2, trips):
            return "half of the warps have no work"
        if config.stages > ceil_div(trips, config.warps):
            return "a warp has more stages than trips"
        return None

    def features(
        self, config: HopperQuantConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        (m, n, k), format = workload.shape.values(), format_of(workload)
        blocks = ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n)
        resident = min(
            base.SHARED_BYTES // config.shared_bytes(format),
            2048 // (config.warps * config.registers),
        )
        waves, trips = ceil_div(blocks, device.units * resident), ceil_div(k, TRIP * config.warps)
        # Of a warp's trip: rounding x, decoding, and a float for each product of a group.
        instructions = 70 * config.tile_m + config.tile_n * (
            4 + 2.5 * config.tile_m * 32 / min(format.group, 32)
        )
        issue = ceil_div(blocks, device.units) * config.warps * trips * instructions / 4
        alone = waves * (
            ceil_div(trips, config.stages) * base.LOAD_CYCLES + trips * 3 * instructions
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

    def cuda_arch(self, device: Device) -> str:
        return "sm_90a"

    def trace(self, config: HopperQuantConfig, workload: Workload, device: Device) -> PrimFunc:
        from tuner.schedules.cuda.sm90.quant_gemv.kernel import trace

        return trace(config, workload)
