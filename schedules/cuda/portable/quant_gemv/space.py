"""The spaces of the operators on a quantised weight, on any GPU from sm_80 on."""

from __future__ import annotations

from collections.abc import Mapping

from tuner.ops import Workload, get_operator
from tuner.ops.weights.ggml.formats import PANEL
from tuner.schedules.common.quant_gemv import QuantTemplate, panels_and_steps, rounded_x_bytes
from tuner.schedules.common.tiling import ceil_div, oversized, slowest
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.portable.quant_gemv.config import (
    PortableDequantizeConfig,
    PortableQuantConfig,
)
from tuner.schedules.device import Device
from tuner.schedules.template import C


class _Portable(PortableTemplate[C], QuantTemplate[C]):
    def applies(self, workload: Workload, device: Device) -> bool:
        panels, steps = panels_and_steps(workload)
        blocks = max(panels, steps) * workload.shape.get("m", min(panels, steps))
        return super().applies(workload, device) and blocks < 2**31


class PortableQuantGemv(_Portable[PortableQuantConfig]):
    name, op = "cuda.quant_gemv", "quant_gemv"
    summary = "one launch rounds x, and the next sums with dp4a"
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


class PortableDequantize(_Portable[PortableDequantizeConfig]):
    name, op = "cuda.dequantize", "dequantize"
    summary = "a block decodes a step of 16 rows through shared memory"
    config_type, kernel_function = PortableDequantizeConfig, "trace_values"


TEMPLATES = [PortableQuantGemv(), PortableDequantize()]
