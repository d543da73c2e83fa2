"""Cosine top-k on any GPU, for any size and alignment: fp32 tiles, and a thread for each list."""

from __future__ import annotations

from collections.abc import Mapping

from tuner.ops import Workload
from tuner.ops.cosine_topk.tiling import Tiling
from tuner.schedules.common.cosine_topk import ALGORITHMS, CosineTemplate, insertions
from tuner.schedules.common.tiling import ceil_div, oversized
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.portable.cosine_topk.config import PortableCosineConfig
from tuner.schedules.device import Device


class PortableCosine(PortableTemplate[PortableCosineConfig], CosineTemplate[PortableCosineConfig]):
    summary = "any size: fp32 tiles in shared memory, and a thread for each list"
    last_resort = True
    config_type = PortableCosineConfig

    def tiling(self, config: PortableCosineConfig, device: Device) -> Tiling:
        return Tiling(config.tile_queries, 64, 16, config.parts, self.stores_scores)

    def waste(self, config: PortableCosineConfig, workload: Workload, device: Device) -> str | None:
        tile = config.tile_queries
        if oversized(tile, max(tile // 2, 16), workload.shape["queries"]):
            return "the tile is mostly padding"
        return super().waste(config, workload, device)

    def features(
        self, config: PortableCosineConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        (_, vectors, dim, k), layout = (
            workload.shape.values(),
            self.layout(config, workload, device),
        )
        slots = device.units * 256 // config.tile_queries
        waves = ceil_div(layout.query_tiles * config.parts, slots)
        tiles = ceil_div(layout.query_tiles * layout.vector_tiles, slots)
        in_turn = tiles if self.stores_scores else waves * layout.part_tiles
        inserted = waves * insertions(k, vectors / config.parts) + insertions(k, k * config.parts)
        return {"waves": waves, "estimate_us": 8 + in_turn * (1 + dim / 12) + inserted * k / 20}


TEMPLATES = [PortableCosine(algorithm) for algorithm in ALGORITHMS]
