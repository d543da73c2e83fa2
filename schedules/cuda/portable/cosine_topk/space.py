"""Cosine top-k on any GPU, for any size and alignment: fp32 tiles, and a thread for each list."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import Workload
from tuner.ops.cosine_topk.tiling import Tiling
from tuner.schedules.common.cosine_topk import CosineTemplate, insertions
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.tiling import ceil_div, oversized

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc


@dataclass(frozen=True)
class PortableCosineConfig(Config):
    tile_queries: int = knob(16, 32, 64)
    parts: int = knob(1, 2, 4, 8, 16, 32, 64, 128, 256)


class PortableCosine(CosineTemplate[PortableCosineConfig]):
    family = "cuda"
    summary = "sm_80 or later, any size: fp32 tiles in shared memory, and a thread for each list"
    targets = ("cuda",)
    last_resort = True
    config_type = PortableCosineConfig
    sources = (
        __name__,
        "tuner.schedules.cuda.portable.cosine_topk.kernel",
        "tuner.schedules.cuda.portable.threads",
        "tuner.schedules.toolchain.nvrtc",
        *CosineTemplate.shared_parts,
    )
    packages = ("apache-tvm", "nvrtc")

    def applies(self, workload: Workload, device: Device) -> bool:
        return device.capability >= 80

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

    def trace(self, config: PortableCosineConfig, workload: Workload, device: Device) -> PrimFunc:
        from tuner.schedules.cuda.portable.cosine_topk.kernel import schedule

        return schedule(self.tiling(config, device), workload.dtype)
