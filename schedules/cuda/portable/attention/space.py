"""Attention on any GPU, for any type, head size and alignment: fp32 tiles in shared memory."""

from tuner.ops import Workload
from tuner.ops.attention.tiling import Tiling
from tuner.ops.attention.variant import Variant
from tuner.schedules.common.attention import ALGORITHMS, OPS, ScheduledAttention, most_rows
from tuner.schedules.common.tiling import ceil_div, half_padding
from tuner.schedules.cuda.portable.attention.config import THREAD_ACCUMULATORS, AttentionConfig
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.device import Device
from tuner.schedules.template import Features


class PortableAttention(PortableTemplate[AttentionConfig], ScheduledAttention[AttentionConfig]):
    summary = "any type and head size: fp32 tiles in shared memory"
    last_resort = True

    def tiling(self, config: AttentionConfig, device: Device) -> Tiling:
        workers = config.blocks_per_sm * device.units
        tile = config.tile_rows, config.tile_keys, THREAD_ACCUMULATORS
        return Tiling(1, *tile, workers, self.full_row, "shared.dyn")

    def flaw(self, config: AttentionConfig, workload: Workload, device: Device) -> str | None:
        if config.shared_bytes(Variant.of(workload)) > device.shared_bytes:
            return "the tiles do not fit in shared memory"
        return super().flaw(config, workload, device)

    def waste(self, config: AttentionConfig, workload: Workload, device: Device) -> str | None:
        if half_padding(config.tile_rows, most_rows(workload), 4):
            return "the tile is mostly padding"
        if config.blocks_per_sm > 1 and self.work(config, workload, device).tasks <= device.units:
            return "each task has an SM to itself already"
        return None

    def features(self, config: AttentionConfig, workload: Workload, device: Device) -> Features:
        work, dim = self.work(config, workload, device), workload.shape["dim"]
        shared = config.shared_bytes(Variant.of(workload))
        resident = min(device.shared_bytes // shared, config.blocks_per_sm)
        per_sm = ceil_div(work.tasks, device.units)
        busy = 2 * dim * work.rows * work.keys / 24
        waits = 2000 + 2 * dim * work.keys / config.threads * 40
        cycles = work.steps * max(per_sm * busy, ceil_div(per_sm, resident) * (busy + waits))
        counts = self.counts(config, workload, device)
        return counts.features() | {"resident_blocks": resident, "estimate_us": 4 + cycles / 1500}


TEMPLATES = [PortableAttention(op, algorithm) for op in OPS for algorithm in ALGORITHMS]
