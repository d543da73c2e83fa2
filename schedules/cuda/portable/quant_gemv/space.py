"""The spaces of the operators on a quantised weight, on any GPU from sm_80 on."""

from tuner.ops import Workload, get_operator
from tuner.ops.weights.ggml.formats import PANEL
from tuner.schedules.common.quant_gemv import panels_and_steps, rounded_x_bytes
from tuner.schedules.common.tiling import ceil_div, half_padding, slowest
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.portable.quant_gemv.config import DequantizeConfig, QuantConfig
from tuner.schedules.device import Device
from tuner.schedules.template import C, Features


class _Portable(PortableTemplate[C]):
    def applies(self, workload: Workload, device: Device) -> bool:
        panels, steps = panels_and_steps(workload)
        blocks = max(panels, steps) * workload.shape.get("m", min(panels, steps))
        return super().applies(workload, device) and blocks < 2**31


class PortableQuantGemv(_Portable[QuantConfig]):
    name, op = "cuda.quant_gemv", "quant_gemv"
    summary = "one launch rounds x, and the next sums with dp4a"

    def waste(self, config: QuantConfig, workload: Workload, device: Device) -> str | None:
        panels, steps = panels_and_steps(workload)
        if config.tile_m * config.panels > 8:
            return "a step's words and accumulators do not fit in registers"
        if (
            half_padding(config.tile_m, workload.shape["m"], 1)
            or half_padding(config.panels, panels, 1)
            or half_padding(config.split_k, steps, 2)
        ):
            return "half of the block has no work"
        return None

    def features(self, config: QuantConfig, workload: Workload, device: Device) -> Features:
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

    def scratch_bytes(self, config: QuantConfig, workload: Workload, device: Device) -> int:
        return rounded_x_bytes(workload)


class PortableDequantize(_Portable[DequantizeConfig]):
    name, op = "cuda.dequantize", "dequantize"
    summary = "a block decodes a step of 16 rows through shared memory"
    kernel_function = "trace_values"


TEMPLATES = [PortableQuantGemv(), PortableDequantize()]
