"""The space of the Hopper GEMM for few rows: swapped operands, and K split over a cluster."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from tuner.ops import Workload, get_operator
from tuner.ops.gemm.op import mnk
from tuner.schedules.device import Device
from tuner.schedules.cuda.sm90.gemm import base
from tuner.schedules.cuda.sm90.gemm.base import HopperTemplate, Pipeline, pipeline_of, steps_of
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.tiling import ceil_div, oversized, slowest, tile_features

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc

ROW_PADDING = 4  # floats after each row of partial sums, which spread a warp's writes over banks


@dataclass(frozen=True)
class NarrowGemmConfig(Config):
    """wgmma's result is at least 64 rows high but may be 8 wide, so y's tile is transposed."""

    tile_m: int = knob(8, 16, 32, 64, 128, 256)
    tile_n: int = knob(64, 128)  # a warpgroup for each 64
    stages: int = knob(3, 4, 5, 6, 8, 10, 12, 16)
    split_k: int = knob(1, 2, 3, 4, 6, 8)  # the blocks of a cluster, which share one tile
    evict_w: bool = knob(False, True)  # w is the first to leave L2
    early_start: bool = knob(False, True)  # programmatic dependent launch

    @property
    def family(self) -> tuple[int, ...]:
        return self.tile_m, self.tile_n, self.split_k

    @property
    def sums_bytes(self) -> int:
        return self.tile_m * (self.tile_n + ROW_PADDING) * 4

    @property
    def overlaps(self) -> bool:
        """Whether registers hold the fp8 sums of two stages."""
        return self.tile_m <= 64

    def stage_bytes(self, pipeline: Pipeline) -> int:
        return pipeline.stage_bytes(self.tile_m, self.tile_n)

    def shared_bytes(self, pipeline: Pipeline) -> int:
        """The partial sums take the stages' place."""
        return pipeline.shared_bytes(self.stages, self.tile_m, self.tile_n)

    def resident(self, pipeline: Pipeline, device: Device) -> int:
        """Blocks that an SM holds; each costs it 1 KB of shared memory more than it asks for."""
        copies = 1 + pipeline.promotes * (2 if self.overlaps else 1)
        registers = (self.tile_n * 2 + 32) * (self.tile_m // 2 * copies + 40)
        by_memory = (device.shared_bytes + 1024) // (self.shared_bytes(pipeline) + 1024)
        return max(min(by_memory, 65536 // registers), 1)


class NarrowGemm(HopperTemplate[NarrowGemmConfig]):
    name = "hopper.narrow_gemm"
    summary = "sm_90, few rows: swapped operands and deterministic split-K"
    config_type = NarrowGemmConfig
    sources: ClassVar = (
        __name__,
        "tuner.schedules.cuda.sm90.gemm.narrow.kernel",
        *HopperTemplate.ring_parts,
        *HopperTemplate.shared_parts,
    )

    def flaw(self, config: NarrowGemmConfig, workload: Workload, device: Device) -> str | None:
        pipeline = pipeline_of(workload)
        if pipeline.promotes and config.tile_m > 128:
            return "the sums do not fit in registers"
        if config.shared_bytes(pipeline) > device.shared_bytes:
            return "the stages do not fit in shared memory"
        if config.sums_bytes > config.stages * config.stage_bytes(pipeline):
            return "the partial sums do not fit in the stages' place"
        if config.split_k > min(steps_of(workload), device.units):
            return "each block of a cluster needs an SM, and a step of K"
        return None

    def waste(self, config: NarrowGemmConfig, workload: Workload, device: Device) -> str | None:
        m, n, _ = mnk(workload)
        tiles = ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n)
        steps = ceil_div(steps_of(workload), config.split_k)
        if config.tile_m > 8 and oversized(config.tile_m, config.tile_m // 2, m):
            return "half of the tile is padding"
        pipeline = pipeline_of(workload)
        alone = pipeline.sparse and pipeline.blocked  # no other template takes these
        if m > config.tile_m and (config.tile_m < 64 or (m > 4 * config.tile_m and not alone)):
            return "each row of tiles reads all of w again, with no multicast"
        if config.split_k > 1 and tiles * (config.split_k - 1) >= 4 * device.units:
            return "a smaller split already gives each SM four blocks"
        if config.stages > 3 and config.stages > 2 * steps:
            return "half of the stages would never be filled"
        if config.evict_w and m > config.tile_m:
            return "another row of tiles still needs w"
        return None

    def features(
        self, config: NarrowGemmConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        (m, n, _), pipeline = mnk(workload), pipeline_of(workload)
        resident = config.resident(pipeline, device)
        slots = max(device.units * resident // config.split_k, 1)
        features = tile_features(workload, config.tile_m, config.tile_n, slots)
        blocks = ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n) * config.split_k
        per_sm = ceil_div(blocks, base.usable_sms(device.units, config.split_k))
        in_flight = (config.stages - 1) * min(resident, per_sm)
        step = slowest(
            *pipeline.stage_cycles(config.tile_n, config.tile_m, config.tile_n // 64),
            config.stage_bytes(pipeline) / base.L2_BYTES_PER_CYCLE,
            base.LOAD_CYCLES / in_flight,
        )
        reduce = config.sums_bytes / (16 if config.split_k > 1 else 32)
        cycles = per_sm * (ceil_div(steps_of(workload), config.split_k) * step + reduce) + 300
        memory_us = get_operator(self.op).traffic(workload) / base.MEMORY_BYTES_PER_US
        tile_bytes = config.tile_n * pipeline.w_bytes
        return features | {
            "shared_bytes": config.shared_bytes(pipeline),
            "blocks_per_sm": blocks / device.units,
            "resident_blocks": resident,
            # With a slot to spare, the next call sets itself up while this one runs.
            "spare_slots": resident - per_sm,
            "bytes_in_flight": min(blocks, device.units) * in_flight * tile_bytes,
            "estimate_us": base.launch_us(config.early_start)
            + slowest(cycles / base.CYCLES_PER_US, memory_us),
        }

    def trace(self, config: NarrowGemmConfig, workload: Workload, device: Device) -> PrimFunc:
        from tuner.schedules.cuda.sm90.gemm.narrow.kernel import trace

        return trace(config, workload)
