"""The space of row quantisation on Hopper, which reads x once and keeps each group in registers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import Operand, Workload, get_operator
from tuner.schedules.device import Device
from tuner.schedules.cuda.sm90.gemm import base
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.quantize_rows import QuantizeTemplate, group_counts
from tuner.schedules.common.tiling import ceil_div, slowest

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc

VECTOR = 8  # values that a thread loads, and stores, at a time


@dataclass(frozen=True)
class HopperQuantizeConfig(Config):
    threads_per_row: int = knob(*(2**power for power in range(1, 11)))  # or per group
    vectors: int = knob(1, 2, 3, 4, 6, 8)  # for each thread
    early_start: bool = knob(False, True)  # programmatic dependent launch

    @property
    def threads(self) -> int:
        return max(self.threads_per_row, 128)

    @property
    def span(self) -> int:
        return self.threads_per_row * self.vectors * VECTOR


class HopperQuantizeRows(QuantizeTemplate[HopperQuantizeConfig]):
    name = "hopper.quantize_rows"
    summary = "sm_90, K a multiple of 8: one pass, with vector loads and hardware rounding"
    targets = ("cuda",)
    pipeline = "tirx"
    config_type = HopperQuantizeConfig
    packages = ("apache-tvm", "nvrtc")
    sources = (
        __name__,
        "tuner.schedules.cuda.ptx.pdl",
        "tuner.schedules.cuda.sm90.gemm.mainloop.lifting",
        "tuner.schedules.cuda.ptx.tma",
        "tuner.schedules.cuda.sm90.gemm.mainloop.fp4",
        "tuner.schedules.cuda.sm90.quantize_rows.kernel",
        "tuner.schedules.toolchain.nvrtc",
        *QuantizeTemplate.shared_parts,
        *base.HopperTemplate.shared_parts,
    )

    def applies(self, workload: Workload, device: Device) -> bool:
        k = workload.shape["k"]
        fits = max(k, group_counts(workload)[0]) <= base.MAX_SIZE
        return device.capability == 90 and k % VECTOR == 0 and fits

    def flaw(self, config: HopperQuantizeConfig, workload: Workload, device: Device) -> str | None:
        if config.span < group_counts(workload)[1]:
            return "the threads do not cover a group"
        if config.threads * (config.vectors * VECTOR + 32) > 65536:
            return "the values do not fit in registers"
        return None

    def waste(self, config: HopperQuantizeConfig, workload: Workload, device: Device) -> str | None:
        if config.span > 2 * VECTOR and config.span >= 2 * group_counts(workload)[1]:
            return "half of the loads lie beyond the group"
        return None

    def features(
        self, config: HopperQuantizeConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        groups, size = group_counts(workload)
        blocks = ceil_div(groups * config.threads_per_row, config.threads)
        compute_us = ceil_div(blocks, device.units) * config.threads * config.vectors / 1200
        memory_us = get_operator(self.op).traffic(workload) / base.MEMORY_BYTES_PER_US
        return {
            "blocks_per_sm": blocks / device.units,
            "tile_waste": 1 - size / config.span,
            "estimate_us": base.launch_us(config.early_start) + slowest(compute_us, memory_us),
        }

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        return misalignment == 0 and super().takes_layout(operand, strides, misalignment)

    def cuda_arch(self, device: Device) -> str:
        return "sm_90a"

    def trace(self, config: HopperQuantizeConfig, workload: Workload, device: Device) -> PrimFunc:
        from tuner.schedules.cuda.sm90.quantize_rows.kernel import trace

        return trace(config, workload)
