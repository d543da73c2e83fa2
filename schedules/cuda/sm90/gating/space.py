"""The space of gating on Hopper, where a group of threads keeps a token's logits in registers."""

from tuner.ops import Workload
from tuner.ops.gating.options import GatingSpec
from tuner.schedules.common.tiling import ceil_div, slowest
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.gating.config import GatingConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features


class HopperGating(base.HopperTemplate[GatingConfig]):
    name, op = "hopper.topk_gating", "topk_gating"
    summary = "one launch, with a part of a warp, a warp or a block for each token"
    needs_alignment = False

    def applies(self, workload: Workload, device: Device) -> bool:
        fits = GatingSpec.of(workload).is_plain and workload.shape["tokens"] <= base.MAX_SIZE
        return super().applies(workload, device) and fits

    def flaw(self, config: GatingConfig, workload: Workload, device: Device) -> str | None:
        if not workload.shape["experts"] <= config.span <= 1024:
            return "the threads must cover the experts, whose indices have ten bits"
        if config.selection == "rounds" and config.threads_per_token > 32:
            return "each round would need a barrier"
        return None

    def waste(self, config: GatingConfig, workload: Workload, device: Device) -> str | None:
        if config.span >= 2 * workload.shape["experts"] and config.span > 2:
            return "half of the threads have no expert"
        if config.selection == "counting" and config.values > 4:
            return "each thread would compare many values with every expert"
        return None

    def features(self, config: GatingConfig, workload: Workload, device: Device) -> Features:
        tokens, experts, k = workload.shape.values()
        steps = min(config.threads_per_token, 32).bit_length() - 1
        if config.selection == "rounds":
            exchanges = (1 if steps == 5 else steps) * (1 + (workload.dtype == "fp32"))
            work, waits = k * (4 * config.values + 2 * exchanges), k * exchanges
        else:
            work, waits = experts * (8 * config.values + 1) // 4, 8
        work += 30 * config.values + 60
        warps = ceil_div(ceil_div(tokens * config.threads_per_token, config.threads), device.units)
        cycles = slowest(warps * config.threads / 128 * work, 2 * work + 30 * (waits + steps))
        return {"estimate_us": base.launch_us(config.early_start) - 1 + cycles / base.CYCLES_PER_US}


TEMPLATES = [HopperGating()]
