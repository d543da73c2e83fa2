"""The space of the GEMM on AMX, the matrix unit of Xeons since Sapphire Rapids."""

from tuner.ops import Workload, get_operator
from tuner.ops.gemm.options import mnk, spec_of
from tuner.ops.weights.prepacked.format import per_word
from tuner.schedules.common.tiling import ceil_div, slowest
from tuner.schedules.cpu.gemm.amx.config import SIDE, AmxConfig
from tuner.schedules.cpu.gemm.base import CpuGemmTemplate, memory_us
from tuner.schedules.cpu.gemm.panel.space import covered, sizes_of, tasks_of
from tuner.schedules.device import Device, request_tile_state
from tuner.schedules.template import Features, KernelFunction

_FEATURES = {"bf16": "amx_bf16", "int8": "amx_int8"}
_PANEL_BYTES = 1 << 20  # half of a core's L2


class AmxGemm(CpuGemmTemplate[AmxConfig]):
    name = "cpu.amx_gemm"
    summary = "bf16 or int8 on AMX: one operand in panels, and the other copied 32 rows at a time"

    def applies(self, workload: Workload, device: Device) -> bool:
        feature, spec = _FEATURES.get(workload.dtype), spec_of(workload)
        words = SIDE if spec.prepacked else 1  # whose panels are not padded to whole registers
        return (
            super().applies(workload, device)
            and bool(feature and device.has(feature))
            and not spec.in_blocks
            and mnk(workload)[2] % (words * per_word(workload.dtype)) == 0
        )

    def flaw(self, config: AmxConfig, workload: Workload, device: Device) -> str | None:
        is_packed = spec_of(workload).prepacked
        return "w comes in panels" if is_packed and config.vector_axis == "m" else None

    def waste(self, config: AmxConfig, workload: Workload, device: Device) -> str | None:
        (across, along, _), blocking = sizes_of(config, workload), config.blocking(device)
        if (config.rows > SIDE, config.vectors > 1) != (across > SIDE, along > SIDE):
            return "the tile is half padding, or leaves half of the registers idle"
        if blocking.along.tile * config.vector_tiles * config.tile_k * 4 > _PANEL_BYTES:
            return "the panels do not stay in a core's L2"
        return covered(config, workload, device)

    def features(self, config: AmxConfig, workload: Workload, device: Device) -> Features:
        rows, width, waves, features = tasks_of(config, workload, device)
        depth = min(config.tile_k, words := sizes_of(config, workload)[2])
        blocks = ceil_div(words, depth)
        # In cycles. A product of two registers takes 16, and more while L2 supplies them.
        multiply = rows * width / SIDE**2 * (words * (1.3 if depth <= 256 else 1.6) + blocks * 60)
        fetch = words * (width * (0.1 if spec_of(workload).prepacked else 0.6) + rows * 0.3)
        store = rows * width * (5 if config.vector_axis == "m" else 0.4)
        working = 4 * width * (depth + rows * (config.vector_axis == "m" or blocks > 1))
        cycles = (multiply + fetch + store) * (1 + 0.1 * max(working / _PANEL_BYTES - 1, 0))
        traffic_us = memory_us(get_operator(self.op).traffic(workload), device)
        return features | {
            "working_bytes": working,
            "pack_share": fetch / (multiply + fetch),
            "estimate_us": 2 + slowest(waves * cycles / 2800, traffic_us),
        }

    def adapted(self, kernel: KernelFunction, workload: Workload) -> KernelFunction:
        """A worker is told its device, and so has not asked yet."""
        if not request_tile_state():
            raise RuntimeError("Linux does not let this process use AMX")
        return kernel


TEMPLATES = [AmxGemm()]
