"""The spaces of the operators on a quantised weight, on any GPU from sm_80 on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import Workload, get_operator
from tuner.ops.weights.ggml.formats import PANEL
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.quant_gemv import QuantTemplate, panels_and_steps, rounded_x_bytes
from tuner.schedules.template import C
from tuner.schedules.common.tiling import ceil_div, oversized, slowest

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc


class _Portable(QuantTemplate[C]):
    targets, packages = ("cuda",), ("apache-tvm", "nvrtc")
    sources = (
        __name__,
        "tuner.schedules.cuda.portable.quant_gemv.kernel",
        "tuner.schedules.cuda.portable.threads",
        "tuner.schedules.toolchain.nvrtc",
        *QuantTemplate.shared_parts,
    )

    def applies(self, workload: Workload, device: Device) -> bool:
        panels, steps = panels_and_steps(workload)
        blocks = max(panels, steps) * workload.shape.get("m", min(panels, steps))
        return device.capability >= 80 and blocks < 2**31


@dataclass(frozen=True)
class PortableQuantConfig(Config):
    tile_m: int = knob(1, 2, 4, 8)
    panels: int = knob(1, 2, 4)  # of 16 rows of w in a block; a thread has a row of each
    split_k: int = knob(2, 4, 8, 16, 32)  # threads that take turns at a row's steps


class PortableQuantGemv(_Portable[PortableQuantConfig]):
    name, op = "cuda.quant_gemv", "quant_gemv"
    summary = "sm_80 or later: one launch rounds x, and the next sums with dp4a"
    config_type = PortableQuantConfig

    def waste(self, config: PortableQuantConfig, workload: Workload, device: Device) -> str | None:
        panels, steps = panels_and_steps(workload)
        if config.tile_m * config.panels > 8:
            return "a step's words and sums do not fit in registers"
        for size, least, needed in (
            (config.tile_m, 1, workload.shape["m"]),
            (config.panels, 1, panels),
            (config.split_k, 2, steps),
        ):
            if size > least and oversized(size, size // 2, needed):
                return "half of the block has no work"
        return None

    def features(
        self, config: PortableQuantConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        (panels, steps), (m, n, k) = panels_and_steps(workload), workload.shape.values()
        passes, threads = ceil_div(m, config.tile_m), config.split_k * PANEL
        waves = ceil_div(passes * ceil_div(panels, config.panels) * threads, device.units * 1024)
        instructions = passes * n * k / 4 * (3 + config.tile_m * (1.5 + 1 / config.panels))
        times = (
            waves * ceil_div(steps, config.split_k) * (0.8 + 0.2 * config.tile_m * config.panels),
            instructions / (device.units * 64 * 1600),
            get_operator(self.op).traffic(workload) / (device.units * 18e3),
        )
        return {"waves": waves, "passes": passes, "estimate_us": 5 + slowest(*times)}

    def scratch_bytes(self, config: PortableQuantConfig, workload: Workload, device: Device) -> int:
        return rounded_x_bytes(workload)

    def trace(self, config: PortableQuantConfig, workload: Workload, device: Device) -> PrimFunc:
        from tuner.schedules.cuda.portable.quant_gemv.kernel import schedule_gemv

        return schedule_gemv(config, workload)


@dataclass(frozen=True)
class PortableDequantizeConfig(Config):
    threads: int = knob(64, 128, 256)


class PortableDequantize(_Portable[PortableDequantizeConfig]):
    name, op = "cuda.dequantize", "dequantize"
    summary = "sm_80 or later: a block decodes a step of 16 rows through shared memory"
    config_type = PortableDequantizeConfig

    def trace(
        self, config: PortableDequantizeConfig, workload: Workload, device: Device
    ) -> PrimFunc:
        from tuner.schedules.cuda.portable.quant_gemv.kernel import schedule_values

        return schedule_values(config, workload)
