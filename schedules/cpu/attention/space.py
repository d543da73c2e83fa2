"""The space of attention on a CPU, whose vector registers run along the queries."""

from tuner.ops import Workload
from tuner.ops.attention.tiling import Tiling
from tuner.schedules.common.attention import ALGORITHMS, OPS, ScheduledAttention, most_rows
from tuner.schedules.common.tiling import ceil_div, half_padding
from tuner.schedules.cpu.attention.config import AttentionConfig
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.device import Device, vector_lanes, vector_registers
from tuner.schedules.template import Features


class CpuAttention(CpuTemplate[AttentionConfig], ScheduledAttention[AttentionConfig]):
    summary = "both products in one register tile, in fp32, with the heads of a group packed"

    def tiling(self, config: AttentionConfig, device: Device) -> Tiling:
        width = config.registers * vector_lanes(device)
        tile = config.panels, width, config.tile_keys, config.broadcasts
        return Tiling(*tile, device.units, self.full_row)

    def waste(self, config: AttentionConfig, workload: Workload, device: Device) -> str | None:
        rows = self.tiling(config, device).tile_rows
        acc_count = config.registers * config.broadcasts
        if acc_count + config.registers + 2 > vector_registers(device):
            return "LLVM spills a register tile that leaves it no register to spare"
        if acc_count < 8:
            return "too few accumulators to hide the latency of a multiply-add"
        has_few_rows = half_padding(rows, most_rows(workload), vector_lanes(device))
        if has_few_rows or half_padding(config.tile_keys, workload.shape["keys"], 24):
            return "the tile is mostly padding"
        return None

    def features(self, config: AttentionConfig, workload: Workload, device: Device) -> Features:
        work, lanes = self.work(config, workload, device), vector_lanes(device)
        dim = workload.shape["dim"]
        acc_count = config.registers * config.broadcasts
        # Cycles for one step, at two FMAs or two loads a cycle.
        issue = max(acc_count, config.registers + config.broadcasts) / 2 + 0.3
        padded = ceil_div(dim, config.broadcasts) * config.broadcasts
        vectors = work.rows * work.keys / lanes
        step = vectors / acc_count * issue * (dim + padded) + vectors * 14
        step += work.rows * padded / lanes * 2
        task = work.steps * step + 3 * work.rows * dim
        share = ceil_div(work.tasks, device.units) / work.tasks
        counts = self.counts(config, workload, device)
        cycles = work.tasks * task + counts.traffic_bytes / 16
        return counts.features() | {
            "scratch_bytes": self.scratch_bytes(config, workload, device) or 0,
            "busy_threads": 1 / share,
            "tile_bytes": 4 * (2 * dim * (work.rows + work.keys) + 3 * work.rows * work.keys),
            "estimate_us": 5 + cycles * share / 3000,
        }


TEMPLATES = [CpuAttention(op, algorithm) for op in OPS for algorithm in ALGORITHMS]
