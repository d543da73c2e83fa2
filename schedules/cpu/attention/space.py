"""The space of attention on a CPU, whose vector registers run along the queries."""

from __future__ import annotations

from collections.abc import Mapping

from tuner.ops import Workload
from tuner.ops.attention.tiling import Tiling
from tuner.schedules.common.attention import ScheduledAttention
from tuner.schedules.common.tiling import ceil_div, oversized
from tuner.schedules.cpu.attention.config import CpuAttentionConfig
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.device import Device, vector_lanes, vector_registers


class CpuAttention(CpuTemplate[CpuAttentionConfig], ScheduledAttention[CpuAttentionConfig]):
    summary = "both products in one register tile, in fp32, with the heads of a group packed"
    config_type = CpuAttentionConfig

    def tiling(self, config: CpuAttentionConfig, device: Device) -> Tiling:
        width = config.registers * vector_lanes(device)
        return Tiling(
            config.panels, width, config.tile_keys, config.broadcasts, device.units, self.full_row
        )

    def waste(self, config: CpuAttentionConfig, workload: Workload, device: Device) -> str | None:
        _, heads, kv_heads, queries, keys, _ = workload.shape.values()
        rows, sums = self.tiling(config, device).tile_rows, config.registers * config.broadcasts
        if sums + config.registers + 2 > vector_registers(device):
            return "LLVM spills a register tile that leaves it no register to spare"
        if sums < 8:
            return "too few sums to hide the latency of a multiply-add"
        if oversized(
            rows, max(rows // 2, vector_lanes(device)), heads // kv_heads * queries
        ) or oversized(config.tile_keys, max(config.tile_keys // 2, 24), keys):
            return "the tile is mostly padding"
        return None

    def features(
        self, config: CpuAttentionConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        work, lanes, dim = (
            self.work(config, workload, device),
            vector_lanes(device),
            workload.shape["dim"],
        )
        sums = config.registers * config.broadcasts
        turn = max(sums, config.registers + config.broadcasts) / 2 + 0.3  # two FMAs or two loads
        padded = ceil_div(dim, config.broadcasts) * config.broadcasts
        vectors = work.rows * work.keys / lanes
        step = (
            vectors / sums * turn * (dim + padded) + vectors * 14 + work.rows * padded / lanes * 2
        )
        task = work.steps * step + 3 * work.rows * dim
        share = ceil_div(work.tasks, device.units) / work.tasks
        counts = self.counts(config, workload, device)
        cycles = work.tasks * task + counts.traffic_bytes / 16
        return {
            **counts.features(),
            "scratch_bytes": self.scratch_bytes(config, workload, device) or 0,
            "busy_threads": 1 / share,
            "tile_bytes": 4 * (2 * dim * (work.rows + work.keys) + 3 * work.rows * work.keys),
            "estimate_us": 5 + cycles * share / 3000,
        }


TEMPLATES = [CpuAttention("online"), CpuAttention("full_row")]
