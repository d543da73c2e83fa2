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
        return super().applies(workload, device) and workload.shape["tokens"] <= base.MAX_SIZE

    def flaw(self, config: GatingConfig, workload: Workload, device: Device) -> str | None:
        groups = GatingSpec.of(workload).groups
        threads = config.group_threads(groups)
        if threads * config.values < workload.shape["experts"] // groups:
            return "the threads must cover the experts, group by group"
        if config.span > (1024 if groups == 1 else 2048):  # padding may double the groups
            return "the threads would hold more values than any number of experts needs"
        if groups > 1 and threads > 32:
            return "a group's threads must be in one warp"
        if config.selection == "rounds" and config.threads_per_token > 32:
            return "each round would need a barrier"
        return super().flaw(config, workload, device)

    def waste(self, config: GatingConfig, workload: Workload, device: Device) -> str | None:
        groups = GatingSpec.of(workload).groups
        threads = config.group_threads(groups)
        if threads * config.values >= 2 * workload.shape["experts"] // groups and config.span > 2:
            return "half of the threads have no expert"
        if config.selection == "counting" and config.values > 4 and (groups == 1 or threads < 32):
            return "each thread would compare many values with every expert"
        return None

    def features(self, config: GatingConfig, workload: Workload, device: Device) -> Features:
        (tokens, experts, k), spec = workload.shape.values(), GatingSpec.of(workload)
        steps = min(config.threads_per_token, 32).bit_length() - 1
        if config.selection == "rounds":
            exchanges = (1 if steps == 5 else steps) * (2 - config.has_unique_keys(workload))
            work, waits = k * (4 * config.values + 2 * exchanges), k * exchanges
        else:
            work, waits = experts * (8 * config.values + 1) // 4, 8
        work += (30 + 12 * spec.bias) * config.values + 60
        if spec.groups > 1:
            work += 4 * (config.values + spec.groups)
            waits += config.group_threads(spec.groups).bit_length() + 1
        warps = ceil_div(ceil_div(tokens * config.threads_per_token, config.threads), device.units)
        cycles = slowest(warps * config.threads / 128 * work, 2 * work + 30 * (waits + steps))
        return {"estimate_us": base.launch_us(config.early_start) - 1 + cycles / base.CYCLES_PER_US}


TEMPLATES = [HopperGating()]
