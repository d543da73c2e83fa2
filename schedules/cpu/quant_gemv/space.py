"""The spaces of the operators on a quantised weight, on a CPU. A vector's lanes are rows of w."""

from tuner.ops import Workload, get_operator
from tuner.ops.quant_gemv.reference import format_of
from tuner.ops.weights.ggml.formats import PANEL
from tuner.schedules.common.quant_gemv import panels_and_steps, rounded_x_bytes
from tuner.schedules.common.tiling import ceil_div, oversized, slowest
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.cpu.quant_gemv.config import DequantizeConfig, QuantConfig
from tuner.schedules.device import Device, has_vnni, vector_registers
from tuner.schedules.template import Features

_DOT_COST = {"vnni": 1, "avx2": 2.2, "generic": 7}  # instructions for a word


def _best_dot(device: Device) -> str:
    return "vnni" if has_vnni(device) else "avx2" if device.has("avx2") else "generic"


class CpuQuantGemv(CpuTemplate[QuantConfig]):
    name, op = "cpu.quant_gemv", "quant_gemv"
    summary = "integer dot products by VNNI, AVX2 or plain vectors, on 16 rows of w at a time"
    pipeline = "stack"

    def flaw(self, config: QuantConfig, workload: Workload, device: Device) -> str | None:
        if not {"vnni": has_vnni(device), "avx2": device.has("avx2")}.get(config.dot, True):
            return f"the CPU has no {config.dot.upper()}"
        return None

    def waste(self, config: QuantConfig, workload: Workload, device: Device) -> str | None:
        acc_count = config.tile_m * PANEL // config.lanes(device)
        if config.dot != _best_dot(device):
            return "the CPU has a shorter way to sum products of bytes"
        if acc_count > vector_registers(device) // 2:
            return "the accumulators leave no registers for the codes"
        if oversized(config.tile_m, config.tile_m // 2, workload.shape["m"]):
            return "half of the tile's rows are padding"
        return None

    def features(self, config: QuantConfig, workload: Workload, device: Device) -> Features:
        (m, _, k), (panels, _) = workload.shape.values(), panels_and_steps(workload)
        passes = ceil_div(m, config.tile_m)
        vectors = ceil_div(panels, device.units) * PANEL / config.lanes(device) * k / 4
        decoding = 1 + 2 * len(format_of(workload).codes.parts)
        cycles = passes * vectors * (decoding + config.tile_m * (_DOT_COST[config.dot] + 0.6)) / 2
        rate = (28e3 if config.prefetch else 12e3) * device.units**0.7
        memory_us = get_operator(self.op).traffic(workload) / rate
        return {"passes": passes, "estimate_us": 3 + slowest(cycles / 3500, memory_us)}

    def scratch_bytes(self, config: QuantConfig, workload: Workload, device: Device) -> int:
        return rounded_x_bytes(workload)


class CpuDequantize(CpuTemplate[DequantizeConfig]):
    name, op = "cpu.dequantize", "dequantize"
    summary = "decodes a step of 16 rows in vectors, and writes it row by row"
    kernel_function = "trace_values"


TEMPLATES = [CpuQuantGemv(), CpuDequantize()]
