"""The Hopper GEMM's space."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from tuner.ops import Workload, get_operator
from tuner.ops.gemm import mnk
from tuner.ops.gemm_options import BLOCK
from tuner.schedules.device import Device
from tuner.schedules.hopper import base
from tuner.schedules.hopper.base import HopperTemplate, Pipeline, pipeline_of
from tuner.schedules.knobs import Config, knob
from tuner.schedules.tiling import ceil_div, oversized, slowest, tile_features

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc

STAGES = (3, 4, 5, 6, 7, 8, 9, 10, 12, 16)


@dataclass(frozen=True)
class HopperGemmConfig(Config):
    tile_m: int = knob(64, 128, 256)
    tile_n: int = knob(*range(16, 257, 16))
    stages: int = knob(*STAGES)
    cluster_m: int = knob(1, 2, 4)  # blocks stacked along M; they share a tile of w by multicast
    cluster_n: int = knob(1, 2, 4)  # blocks side by side along N; they share a tile of x
    # Rasterisation: this many rows of clusters go down each column before the next column starts,
    # so that tiles in flight together share their operands in L2.
    group: int = knob(1, 4, 8, 16)
    ping_pong: bool = knob(False, True)  # two consumers take turns at tiles, not halves of one
    evict_w: bool = knob(False, True)  # w is the first to leave L2
    early_start: bool = knob(False, True)  # programmatic dependent launch

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def consumers(self) -> int:
        """Warpgroups that multiply."""
        return 2 if self.ping_pong else min(self.tile_m // 64, 2)

    @property
    def slabs(self) -> int:
        """Instructions of 64 rows that cover one consumer's part of a tile."""
        return self.tile_m // 64 // (1 if self.ping_pong else self.consumers)

    def slots(self, sms: int) -> int:
        """Clusters that run at once."""
        return max(base.usable_sms(sms, self.cluster) // self.cluster, 1)

    def store_bytes(self, pipeline: Pipeline) -> int:
        """Of each row, in one store of the epilogue."""
        return math.gcd(self.tile_n * pipeline.out_bytes, 128)

    def shared_bytes(self, pipeline: Pipeline) -> int:
        """Each consumer warp has two slots of 16 rows of y."""
        slots = self.consumers * 128 * self.store_bytes(pipeline)
        return pipeline.shared_bytes(self.stages, self.tile_m, self.tile_n) + slots


def _flaw(config: HopperGemmConfig, pipeline: Pipeline, device: Device) -> str | None:
    if (config.slabs + pipeline.promotes) * config.tile_n // 2 > 192:
        return "the sums do not fit in registers"
    if config.shared_bytes(pipeline) > device.shared_bytes:
        return "the stages do not fit in shared memory"
    if config.ping_pong and (pipeline.promotes or pipeline.widens):
        return "both consumers must work on each stage to keep the tensor cores busy"
    if pipeline.blocked and config.tile_n - math.gcd(config.tile_n, BLOCK) > BLOCK:
        return "a tile would span three of w's blocks"
    if config.cluster > min(device.units, 8):
        return "a cluster has at most eight blocks, each on an SM of its own"
    return None


def _waste(config: HopperGemmConfig, pipeline: Pipeline, device: Device) -> str | None:
    """The pruning rules that hold at every size."""
    if not config.early_start:
        return "the next call starts only after the last load, so it cannot get in the way"
    share = config.shared_bytes(pipeline) / device.shared_bytes
    leaves_half = config.consumers == 1 and 0.35 < share < 0.5  # for the next call's block
    if share < 0.6 and config.stages < STAGES[-2] and not leaves_half:
        return "one block holds the SM, so shared memory left idle hides no latency"
    return None


@cache
def _shortlist(pipeline: Pipeline, device: Device, shared_bytes: int) -> list[HopperGemmConfig]:
    """`shared_bytes` is for the cache's key, since a device's identity leaves it out."""
    return [
        config
        for config in HopperGemmConfig.space()
        if not _waste(config, pipeline, device) and not _flaw(config, pipeline, device)
    ]


class HopperGemm(HopperTemplate[HopperGemmConfig]):
    name = "hopper.gemm"
    summary = "sm_90: persistent, warp-specialised, TMA and wgmma"
    config_type = HopperGemmConfig
    sources = (
        __name__,
        "tuner.schedules.hopper.epilogue",
        "tuner.schedules.hopper.gemm_kernel",
        "tuner.schedules.hopper.scheduler",
        *HopperTemplate.ring_parts,
        *HopperTemplate.shared_parts,
    )

    def flaw(self, config: HopperGemmConfig, workload: Workload, device: Device) -> str | None:
        return _flaw(config, pipeline_of(workload), device)

    def shortlist(self, workload: Workload, device: Device) -> Sequence[HopperGemmConfig]:
        return _shortlist(pipeline_of(workload), device, device.shared_bytes)

    def waste(self, config: HopperGemmConfig, workload: Workload, device: Device) -> str | None:
        m, n, _ = mnk(workload)
        rows = ceil_div(m, config.tile_m * config.cluster_m)
        columns = ceil_div(n, config.tile_n * config.cluster_n)
        if config.tile_m > 64 and oversized(config.tile_m, config.tile_m // 2, m):
            return "half of the tile is padding"
        if config.tile_n > 16 and oversized(config.tile_n, config.tile_n - 16, n):
            return "a narrower tile covers N"
        if (
            m <= (config.cluster_m - 1) * config.tile_m
            or n <= (config.cluster_n - 1) * config.tile_n
        ):
            return "a block of every cluster would lie outside y"
        one_wave = rows * columns <= config.slots(device.units)
        if config.cluster > 4 and not one_wave:
            return "the SMs that clusters of eight leave idle cost more than multicast saves"
        if config.ping_pong and one_wave:
            return "the second consumer would never get a tile"
        if config.group > 1 and (one_wave or rows <= config.group // 2 - (config.group == 4)):
            return "a smaller group puts the same tiles in flight together"
        if config.evict_w and rows > 1:
            return "another row of tiles still needs w"
        return _waste(config, pipeline_of(workload), device)

    def features(
        self, config: HopperGemmConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        (m, n, k), pipeline = mnk(workload), pipeline_of(workload)
        steps, store_bytes = ceil_div(k, pipeline.step_k), config.store_bytes(pipeline)
        span_m, span_n = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
        slots = config.slots(device.units)
        features = tile_features(workload, span_m, span_n, slots)
        rows, columns = ceil_div(m, span_m), ceil_div(n, span_n)

        loaded = config.tile_m / config.cluster_n + config.tile_n / config.cluster_m
        step = slowest(
            *pipeline.stage_cycles(config.tile_m, config.tile_n, config.consumers),
            loaded * pipeline.loaded_bytes / base.L2_BYTES_PER_CYCLE,
            base.LOAD_CYCLES / (config.stages - 1),
        )
        store = (
            config.tile_m * config.tile_n * pipeline.out_bytes / math.sqrt(8 * store_bytes) + 300
        )
        stores = 2 if config.ping_pong else features["waves"]  # that nothing hides
        cycles = features["waves"] * steps * step + stores * store
        cycles += 600 * (config.cluster > 1)  # to start a cluster, and to keep it in step

        # Each wave reads its own rows of x and w from memory, unless L2 holds them all.
        height = min(max(config.group, slots / columns), rows, slots)
        wave_rows = height * span_m + min(slots / height, columns) * span_n
        wave_bytes = wave_rows * steps * pipeline.loaded_bytes
        least = get_operator(self.op).traffic(workload)
        traffic = (
            least if least < device.cache_bytes else max(features["waves"] * wave_bytes, least)
        )
        return features | {
            "shared_bytes": config.shared_bytes(pipeline),
            "store_bytes": store_bytes,
            "traffic": traffic / least,
            "estimate_us": base.launch_us(config.early_start)
            + slowest(cycles / base.CYCLES_PER_US, traffic / base.MEMORY_BYTES_PER_US),
        }

    def variant(self, workload: Workload, device: Device) -> Mapping[str, Any]:
        return {**super().variant(workload, device), "sms": device.units}

    def trace(self, config: HopperGemmConfig, workload: Workload, device: Device) -> PrimFunc:
        from tuner.schedules.hopper.gemm_kernel import trace

        return trace(config, workload, device.units)
