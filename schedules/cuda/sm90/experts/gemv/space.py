"""The space of Hopper's experts for a few tokens."""

from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.moe.options import ExpertsSpec
from tuner.schedules.common.tiling import ceil_div, slowest
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.experts.gemv.config import TILE, ExpertsGemvConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features

_MOST_TOKENS = 32  # that the search tries it for, since each slot reads its expert's weights


class HopperExpertsGemv(base.HopperTemplate[ExpertsGemvConfig]):
    name, op = "hopper.moe_gemv", "moe"
    summary = "a few tokens: two launches, in which each slot streams its expert into registers"

    def applies(self, workload: Workload, device: Device) -> bool:
        spec, (tokens, _, k, *widths) = ExpertsSpec.of(workload), workload.shape.values()
        return (
            super().applies(workload, device)
            and spec.dtype != "fp32"
            and not (spec.sparse or spec.transposed)
            and not any(width * DTYPES[spec.w_dtype].itemsize % 16 for width in widths)
            and tokens * k * max(widths) <= base.MAX_SIZE // 4
        )

    def flaw(self, config: ExpertsGemvConfig, workload: Workload, device: Device) -> str | None:
        threads = 32 * max(config.warps, config.down_warps)
        if config.registers(ExpertsSpec.of(workload)) > min(65536 // threads, 200):
            return "the loads in flight do not fit in registers"
        return super().flaw(config, workload, device)

    def waste(self, config: ExpertsGemvConfig, workload: Workload, device: Device) -> str | None:
        spec = ExpertsSpec.of(workload)
        tokens, experts, k, hidden, inner = workload.shape.values()
        if tokens > _MOST_TOKENS:
            return "so many tokens are faster in tiles"
        if tokens > 1 and tokens * k >= experts:
            return "many slots may share an expert, and only tiles gain from that"
        span = config.span(spec)
        is_idle = config.warps > 2 and config.warps >= 2 * spec.parts * ceil_div(hidden, span)
        if is_idle or (
            config.down_warps > 4 and config.down_warps >= 2 * k * ceil_div(inner, span)
        ):
            return "half of the warps have no chunk"
        return None

    def features(self, config: ExpertsGemvConfig, workload: Workload, device: Device) -> Features:
        spec, (tokens, _, k, hidden, inner) = ExpertsSpec.of(workload), workload.shape.values()
        launches = (  # the blocks of each, their warps, and each one's chunks
            (
                tokens * k * ceil_div(inner, TILE),
                config.warps,
                spec.parts * ceil_div(hidden, config.span(spec)),
            ),
            (
                tokens * ceil_div(hidden, TILE),
                config.down_warps,
                k * ceil_div(inner, config.span(spec)),
            ),
        )
        waiting_us = 0.0
        for blocks, warps, chunks in launches:
            resident = min(65536 // (32 * warps * config.registers(spec)), 64 // warps, 32)
            waves = ceil_div(blocks, device.units * resident)
            waiting_us += waves * (ceil_div(chunks, warps) * 0.7 + 0.6)
        op = get_operator(self.op)
        read = tokens * k * sum(t.nbytes / t.shape[0] for t in op.inputs(workload) if t.weight)
        l2_us = read / (base.L2_BYTES_PER_CYCLE * device.units * base.CYCLES_PER_US / 2)
        busy_us = slowest(waiting_us, l2_us, op.traffic(workload) / base.MEMORY_BYTES_PER_US)
        launch_us = 2 * (base.launch_us(config.early_start) - 1)
        return {"waiting_us": waiting_us, "estimate_us": launch_us + busy_us}

    def scratch_bytes(self, config: ExpertsGemvConfig, workload: Workload, device: Device) -> int:
        """Each slot's inner values."""
        tokens, _, k, _, inner = workload.shape.values()
        return 2 * tokens * k * inner


TEMPLATES = [HopperExpertsGemv()]
