"""Cosine top-k on any GPU, for any size and alignment: fp32 tiles, and a thread for each list."""

from tuner.ops import Workload
from tuner.ops.cosine_topk.tiling import Tiling
from tuner.schedules.common.cosine_topk import ALGORITHMS, CosineTemplate, insertions
from tuner.schedules.common.tiling import ceil_div, half_padding
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.portable.cosine_topk.config import CosineConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features


class PortableCosine(PortableTemplate[CosineConfig], CosineTemplate[CosineConfig]):
    summary = "any size: fp32 tiles in shared memory, and a thread for each list"
    last_resort = True

    def tiling(self, config: CosineConfig, device: Device) -> Tiling:
        return Tiling(config.tile_queries, 64, 16, config.parts, self.stores_scores)

    def waste(self, config: CosineConfig, workload: Workload, device: Device) -> str | None:
        if half_padding(config.tile_queries, workload.shape["queries"], 16):
            return "the tile is mostly padding"
        return super().waste(config, workload, device)

    def features(self, config: CosineConfig, workload: Workload, device: Device) -> Features:
        _, vectors, dim, k = workload.shape.values()
        layout = self.layout(config, workload, device)
        slots = device.units * 256 // config.tile_queries
        waves = ceil_div(layout.query_tiles * config.parts, slots)
        tiles = ceil_div(layout.query_tiles * layout.vector_tiles, slots)
        serial = tiles if self.stores_scores else waves * layout.part_tiles
        inserted = waves * insertions(k, vectors / config.parts) + insertions(k, k * config.parts)
        return {"waves": waves, "estimate_us": 8 + serial * (1 + dim / 12) + inserted * k / 20}


TEMPLATES = [PortableCosine(algorithm) for algorithm in ALGORITHMS]
