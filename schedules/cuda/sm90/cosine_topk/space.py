"""The space of cosine top-k on Hopper: scores on the tensor cores, and a warp for each list."""

from __future__ import annotations

from collections.abc import Mapping

from tuner.ops import Operand, Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.cosine_topk.tiling import Tiling
from tuner.schedules.common.cosine_topk import ALGORITHMS, CosineTemplate, insertions
from tuner.schedules.common.tiling import ceil_div, oversized, slowest
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.base import HopperTemplate
from tuner.schedules.cuda.sm90.cosine_topk.config import HopperCosineConfig
from tuner.schedules.device import Device

STEP_BYTES = 64  # of each row, that four lanes load together


def _steps(workload: Workload) -> int:
    return ceil_div(workload.shape["dim"] * DTYPES[workload.dtype].itemsize, STEP_BYTES)


class HopperCosine(HopperTemplate[HopperCosineConfig], CosineTemplate[HopperCosineConfig]):
    summary = "rows a multiple of 16 bytes: tensor cores, and a warp for each list"
    config_type = HopperCosineConfig

    def applies(self, workload: Workload, device: Device) -> bool:
        queries, vectors, dim, _ = workload.shape.values()
        whole = dim * DTYPES[workload.dtype].itemsize % 16 == 0
        return super().applies(workload, device) and whole and max(queries + vectors, dim) < 2**30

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
            chunks = ceil_div(layout.query_tiles, layout.chunk_tiles)
            per_sm = ceil_div(layout.chunk_tiles * layout.vector_tiles, sms)
            lists = ceil_div(
                min(queries, layout.chunk_tiles * config.tile_queries) * config.parts, sms
            )
            selecting = ceil_div(lists, 48) * layout.part_tiles * 400 + inserting * max(
                lists / 10, 1
            )
            multiplying = slowest(per_sm * busy, ceil_div(per_sm, resident) * waits)
            cycles, launches = chunks * (multiplying + selecting), 2 * chunks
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


TEMPLATES = [HopperCosine(algorithm) for algorithm in ALGORITHMS]
