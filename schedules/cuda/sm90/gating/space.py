"""The space of gating on Hopper, where a team of threads keeps a token's logits in registers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import Workload
from tuner.schedules.device import Device
from tuner.schedules.common.gating import GatingTemplate
from tuner.schedules.cuda.sm90.gemm import base
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.tiling import ceil_div, slowest

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc


@dataclass(frozen=True)
class HopperGatingConfig(Config):
    threads_per_token: int = knob(*(2**power for power in range(1, 11)))
    values: int = knob(1, 2, 3, 4, 6, 8, 12, 16, 32)  # logits for each thread
    # k rounds that each take the largest, or each expert counting those that beat it.
    selection: str = knob("rounds", "counting")
    early_start: bool = knob(False, True)  # programmatic dependent launch

    @property
    def threads(self) -> int:
        return max(self.threads_per_token, 128)

    @property
    def span(self) -> int:
        return self.threads_per_token * self.values


class HopperGating(GatingTemplate[HopperGatingConfig]):
    name = "hopper.topk_gating"
    summary = "sm_90: one launch, with a part of a warp, a warp or a block for each token"
    targets = ("cuda",)
    pipeline = "tirx"
    config_type = HopperGatingConfig
    packages = ("apache-tvm", "nvrtc")
    sources = (
        __name__,
        "tuner.schedules.cuda.sm90.gating.kernel",
        "tuner.schedules.cuda.collective.block_reduce",
        *GatingTemplate.shared_parts,
        *base.HopperTemplate.shared_parts,
    )

    def applies(self, workload: Workload, device: Device) -> bool:
        return device.capability == 90 and workload.shape["tokens"] <= base.MAX_SIZE

    def flaw(self, config: HopperGatingConfig, workload: Workload, device: Device) -> str | None:
        if not workload.shape["experts"] <= config.span <= 1024:
            return "the threads must cover the experts, whose indices have ten bits"
        if config.selection == "rounds" and config.threads_per_token > 32:
            return "each round would need a barrier"
        return None

    def waste(self, config: HopperGatingConfig, workload: Workload, device: Device) -> str | None:
        if config.span >= 2 * workload.shape["experts"] and config.span > 2:
            return "half of the threads have no expert"
        if config.selection == "counting" and config.values > 4:
            return "each thread would compare many values with every expert"
        return None

    def features(
        self, config: HopperGatingConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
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

    def cuda_arch(self, device: Device) -> str:
        return "sm_90a"

    def trace(self, config: HopperGatingConfig, workload: Workload, device: Device) -> PrimFunc:
        from tuner.schedules.cuda.sm90.gating.kernel import trace

        return trace(config, workload)
