"""The space of cosine top-k on Hopper: scores on the tensor cores, and a warp for each list."""

from tuner.ops import Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.cosine_topk.tiling import Tiling
from tuner.schedules.common.cosine_topk import ALGORITHMS, CosineTemplate, insertions
from tuner.schedules.common.tiling import ceil_div, half_padding, slowest
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.cosine_topk.config import CosineConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features

STEP_BYTES = 64  # of each row, that four lanes load together


def _steps(workload: Workload) -> int:
    return ceil_div(workload.shape["dim"] * DTYPES[workload.dtype].itemsize, STEP_BYTES)


class HopperCosine(base.HopperTemplate[CosineConfig], CosineTemplate[CosineConfig]):
    summary = "rows a multiple of 16 bytes: tensor cores, and a warp for each list"

    def applies(self, workload: Workload, device: Device) -> bool:
        queries, vectors, dim, _ = workload.shape.values()
        whole = dim * DTYPES[workload.dtype].itemsize % 16 == 0
        return super().applies(workload, device) and whole and max(queries + vectors, dim) < 2**30

    def tiling(self, config: CosineConfig, device: Device) -> Tiling:
        return Tiling(config.tile_queries, config.tile_vectors, 1, config.parts, self.stores_scores)

    def flaw(self, config: CosineConfig, workload: Workload, device: Device) -> str | None:
        if 32 * config.slots < workload.shape["k"]:
            return "a warp's lanes do not hold k entries"
        if config.registers > min(255, 2048 // config.warps):
            return "the accumulators and the loads do not fit in registers"
        if not self.stores_scores and config.shared_bytes > device.shared_bytes:
            return "the scores and the lists do not fit in shared memory"
        return super().flaw(config, workload, device)

    def waste(self, config: CosineConfig, workload: Workload, device: Device) -> str | None:
        queries, vectors, _, k = workload.shape.values()
        if half_padding(config.slots, ceil_div(k, 32), 1):
            return "half of each list is idle"
        if (
            half_padding(config.tile_queries, queries, 8)
            or half_padding(config.tile_vectors, vectors, 64)
            or half_padding(config.loads, _steps(workload), 1)
        ):
            return "the tile is mostly padding"
        return super().waste(config, workload, device)

    def features(self, config: CosineConfig, workload: Workload, device: Device) -> Features:
        (queries, vectors, _, k), steps = workload.shape.values(), _steps(workload)
        layout, sms = self.layout(config, workload, device), device.units
        resident = 2048 // (config.warps * config.registers)
        pairs = config.tile_queries * config.tile_vectors
        products = pairs / 128 * (3 if workload.dtype == "fp32" else 2)
        loading = config.tile_vectors * STEP_BYTES / base.L2_BYTES_PER_CYCLE
        busy = steps * slowest(1.5 * products, loading) + pairs / 8
        waits = 600 * (1 + ceil_div(steps, config.loads))
        inserting = insertions(k, vectors / config.parts) * (40 + 10 * config.slots)
        if self.stores_scores:
            chunks = ceil_div(layout.query_tiles, layout.chunk_tiles)
            per_sm = ceil_div(layout.chunk_tiles * layout.vector_tiles, sms)
            chunk = min(queries, layout.chunk_tiles * config.tile_queries)
            lists = ceil_div(chunk * config.parts, sms)
            selecting = ceil_div(lists, 48) * layout.part_tiles * 400
            selecting += inserting * max(lists / 10, 1)
            multiplying = slowest(per_sm * busy, ceil_div(per_sm, resident) * waits)
            cycles, launches = chunks * (multiplying + selecting), 2 * chunks
        else:
            per_sm = ceil_div(layout.query_tiles * config.parts, sms)
            issued = layout.part_tiles * busy + config.tile_queries * inserting / 10
            warp_lists = ceil_div(config.tile_queries, config.warps)
            alone = layout.part_tiles * waits + warp_lists * inserting
            cycles, launches = slowest(per_sm * issued, ceil_div(per_sm, resident) * alone), 1
        launches += 1 + (config.parts > 1)
        measuring_us = (queries + vectors) * steps * STEP_BYTES / base.MEMORY_BYTES_PER_US
        launch_us = launches * (base.launch_us(config.early_start) - 1)
        estimate_us = launch_us + measuring_us + cycles / base.CYCLES_PER_US
        return {"blocks_per_sm": per_sm, "resident_blocks": resident, "estimate_us": estimate_us}

    def scratch_bytes(self, config: CosineConfig, workload: Workload, device: Device) -> int | None:
        """The queries' mma fragments follow the common layout."""
        layout = self.layout(config, workload, device)
        rows = layout.query_tiles * config.tile_queries
        return int(4 * layout.words + rows * _steps(workload) * STEP_BYTES)


TEMPLATES = [HopperCosine(algorithm) for algorithm in ALGORITHMS]
