"""The space of cosine top-k on a CPU, whose vector registers run along the queries."""

from tuner.ops import Workload
from tuner.ops.cosine_topk.tiling import Tiling
from tuner.schedules.common.cosine_topk import ALGORITHMS, CosineTemplate, insertions
from tuner.schedules.common.tiling import ceil_div, half_padding
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.cpu.cosine_topk.config import CosineConfig
from tuner.schedules.device import Device, vector_lanes
from tuner.schedules.template import Features


class CpuCosine(CpuTemplate[CosineConfig], CosineTemplate[CosineConfig]):
    summary = "packed tiles of unit vectors, multiplied in fp32"

    def tiling(self, config: CosineConfig, device: Device) -> Tiling:
        queries = config.panels * config.registers * vector_lanes(device)
        tile = queries, config.tile_vectors, config.tile_dim
        return Tiling(*tile, config.parts, self.stores_scores)

    def waste(self, config: CosineConfig, workload: Workload, device: Device) -> str | None:
        (queries, vectors, dim, _), tile = workload.shape.values(), self.tiling(config, device)
        if (
            half_padding(tile.tile_queries, queries, vector_lanes(device))
            or half_padding(tile.tile_vectors, vectors, 48)
            or half_padding(tile.tile_dim, dim, 16)
        ):
            return "the tile is mostly padding"
        return super().waste(config, workload, device)

    def features(self, config: CosineConfig, workload: Workload, device: Device) -> Features:
        (queries, vectors, dim, k), lanes = workload.shape.values(), vector_lanes(device)
        layout = self.layout(config, workload, device)
        across = self.tiling(config, device).tile_queries
        rows, along = config.rows(device), config.tile_vectors
        acc_count = rows * config.registers
        step = max(acc_count, rows + config.registers) / 2 + 0.5  # two FMAs or two loads a cycle
        multiply = config.panels * along / rows * (step * config.tile_dim + 2 * acc_count + 20)
        pack = config.tile_dim * (across * 1.2 + along * 3 / lanes)
        tile = ceil_div(dim, config.tile_dim) * (multiply + pack)
        tile += across * along * (0.7 + 0.5 * self.stores_scores)
        inserted = insertions(k, vectors / config.parts) * config.parts
        cycles = layout.query_tiles * layout.vector_tiles * tile + queries * inserted * (80 + k / 2)
        tasks = layout.query_tiles * (layout.vector_tiles if self.stores_scores else config.parts)
        share = ceil_div(tasks, device.units) / tasks
        measure = (queries + vectors) * (60 + 2 * dim / lanes) / device.units
        return {
            "pack_share": pack / (multiply + pack),
            "busy_threads": 1 / share,
            "estimate_us": 5 + (cycles * share + measure) / 3000,
        }


TEMPLATES = [CpuCosine(algorithm) for algorithm in ALGORITHMS]
