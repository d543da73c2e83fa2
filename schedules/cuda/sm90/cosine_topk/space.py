"""The space of cosine top-k on Hopper: scores on the tensor cores, and a warp for each list."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import Operand, Workload
from tuner.ops.cosine_topk.tiling import Tiling
from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.common.cosine_topk import CosineTemplate, insertions
from tuner.schedules.device import Device
from tuner.schedules.cuda.sm90.gemm import base
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.tiling import ceil_div, oversized, slowest

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc

STEP_BYTES = 64  # of each row, that four lanes load together


@dataclass(frozen=True)
class HopperCosineConfig(Config):
    tile_queries: int = knob(8, 16, 32, 64)
    warp_vectors: int = knob(16, 32)  # that a warp multiplies by all of those
    warps: int = knob(4, 8, 16)
    loads: int = knob(1, 2, 4)  # steps in flight
    parts: int = knob(*(2**power for power in range(10)))
    slots: int = knob(1, 2, 4)  # places of a list in each lane
    early_start: bool = knob(False, True)  # programmatic dependent launch

    @property
    def tile_vectors(self) -> int:
        return self.warps * self.warp_vectors

    @property
    def registers(self) -> int:
        """The sums, the loads in flight, and addresses."""
        sums = self.tile_queries * self.warp_vectors // 32
        return sums + self.loads * (self.tile_queries + self.warp_vectors) // 2 + 56


def _steps(workload: Workload) -> int:
    return ceil_div(workload.shape["dim"] * DTYPES[workload.dtype].itemsize, STEP_BYTES)


class HopperCosine(CosineTemplate[HopperCosineConfig]):
    family = "hopper"
    summary = "sm_90, rows a multiple of 16 bytes: tensor cores, and a warp for each list"
    targets = ("cuda",)
    pipeline = "tirx"
    config_type = HopperCosineConfig
    packages = ("apache-tvm", "nvrtc")
    sources = (
        __name__,
        "tuner.schedules.cuda.sm90.cosine_topk.kernel",
        "tuner.schedules.cuda.sm90.cosine_topk.scores",
        "tuner.schedules.cuda.collective.block_reduce",
        "tuner.schedules.cuda.ptx.vectors",
        "tuner.schedules.cuda.sm90.cosine_topk.warp_list",
        *CosineTemplate.shared_parts,
        *base.HopperTemplate.shared_parts,
    )

    def applies(self, workload: Workload, device: Device) -> bool:
        queries, vectors, dim, _ = workload.shape.values()
        whole = dim * DTYPES[workload.dtype].itemsize % 16 == 0
        return device.capability == 90 and whole and max(queries + vectors, dim) < 2**30

    def tiling(self, config: HopperCosineConfig, device: Device) -> Tiling:
        return Tiling(config.tile_queries, config.tile_vectors, 1, config.parts, self.stores_scores)

    def flaw(self, config: HopperCosineConfig, workload: Workload, device: Device) -> str | None:
        if 32 * config.slots < workload.shape["k"]:
            return "a warp's lanes do not hold k places"
        if config.registers > min(255, 2048 // config.warps):
            return "the sums and the loads do not fit in registers"
        return super().flaw(config, workload, device)

    def waste(self, config: HopperCosineConfig, workload: Workload, device: Device) -> str | None:
        queries, vectors, _, k = workload.shape.values()
        if oversized(config.slots, max(config.slots // 2, 1), ceil_div(k, 32)):
            return "half of each list is idle"
        if (
            oversized(config.tile_queries, max(config.tile_queries // 2, 8), queries)
            or oversized(config.tile_vectors, max(config.tile_vectors // 2, 64), vectors)
            or oversized(config.loads, max(config.loads // 2, 1), _steps(workload))
        ):
            return "the tile is mostly padding"
        return super().waste(config, workload, device)

    def features(
        self, config: HopperCosineConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        (queries, vectors, _, k), steps = workload.shape.values(), _steps(workload)
        layout, sms = self.layout(config, workload, device), device.units
        resident = 2048 // (config.warps * config.registers)
        pairs = config.tile_queries * config.tile_vectors
        products = pairs / 128 * (3 if workload.dtype == "fp32" else 2)
        busy = steps * slowest(
            1.5 * products, config.tile_vectors * STEP_BYTES / base.L2_BYTES_PER_CYCLE
        )
        busy += pairs / 8
        waits = 600 * (1 + ceil_div(steps, config.loads))
        inserting = insertions(k, vectors / config.parts) * (40 + 10 * config.slots)
        if self.stores_scores:
            slabs = ceil_div(layout.query_tiles, layout.slab_tiles)
            per_sm = ceil_div(layout.slab_tiles * layout.vector_tiles, sms)
            lists = ceil_div(
                min(queries, layout.slab_tiles * config.tile_queries) * config.parts, sms
            )
            selecting = ceil_div(lists, 48) * layout.part_tiles * 400 + inserting * max(
                lists / 10, 1
            )
            multiplying = slowest(per_sm * busy, ceil_div(per_sm, resident) * waits)
            cycles, launches = slabs * (multiplying + selecting), 2 * slabs
        else:
            per_sm = ceil_div(layout.query_tiles * config.parts, sms)
            issued = layout.part_tiles * busy + config.tile_queries * inserting / 10
            alone = (
                layout.part_tiles * waits + ceil_div(config.tile_queries, config.warps) * inserting
            )
            cycles, launches = slowest(per_sm * issued, ceil_div(per_sm, resident) * alone), 1
        launches += 1 + (config.parts > 1)
        measuring_us = (queries + vectors) * steps * STEP_BYTES / base.MEMORY_BYTES_PER_US
        return {
            "blocks_per_sm": per_sm,
            "resident_blocks": resident,
            "estimate_us": launches * (base.launch_us(config.early_start) - 1)
            + measuring_us
            + cycles / base.CYCLES_PER_US,
        }

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        return misalignment == 0 and super().takes_layout(operand, strides, misalignment)

    def scratch_bytes(
        self, config: HopperCosineConfig, workload: Workload, device: Device
    ) -> int | None:
        """The queries come last, as the tensor cores take them."""
        layout = self.layout(config, workload, device)
        rows = layout.query_tiles * config.tile_queries
        return int(4 * layout.words + rows * _steps(workload) * STEP_BYTES)

    def cuda_arch(self, device: Device) -> str:
        return "sm_90a"

    def trace(self, config: HopperCosineConfig, workload: Workload, device: Device) -> PrimFunc:
        from tuner.schedules.cuda.sm90.cosine_topk.kernel import trace

        return trace(config, self.tiling(config, device), workload)
