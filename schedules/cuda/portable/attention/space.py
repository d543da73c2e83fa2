"""Attention on any GPU, for any type, head size and alignment: fp32 tiles in shared memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import Workload
from tuner.ops.attention.tiling import Tiling
from tuner.schedules.common.attention import ScheduledAttention
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.tiling import ceil_div, oversized

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc

_SUMS = 4  # of a thread, which share a load of the queries or of the weights


@dataclass(frozen=True)
class PortableAttentionConfig(Config):
    tile_rows: int = knob(4, 8, 16, 32, 64)
    tile_keys: int = knob(4, 16, 32, 64)
    blocks_per_sm: int = knob(1, 4)

    @property
    def threads(self) -> int:
        return min(max(self.tile_rows * self.tile_keys // _SUMS, 64), 512)

    def shared_bytes(self, dim: int) -> int:
        """Of q and the result, k and v, the scores and the weights, and each row's state."""
        rows, keys = self.tile_rows, self.tile_keys
        return 4 * (2 * (dim + _SUMS) * (rows + keys) + 2 * rows * keys + 6 * rows) + 256


class PortableAttention(ScheduledAttention[PortableAttentionConfig]):
    family = "cuda"
    summary = "sm_80 or later, any type and head size: fp32 tiles in shared memory"
    targets = ("cuda",)
    last_resort = True
    config_type = PortableAttentionConfig
    sources = (
        __name__,
        "tuner.schedules.cuda.portable.attention.kernel",
        "tuner.schedules.cuda.portable.threads",
        "tuner.schedules.toolchain.nvrtc",
        *ScheduledAttention.shared_parts,
    )
    packages = ("apache-tvm", "nvrtc")

    def applies(self, workload: Workload, device: Device) -> bool:
        return device.capability >= 80

    def tiling(self, config: PortableAttentionConfig, device: Device) -> Tiling:
        workers = config.blocks_per_sm * device.units
        return Tiling(
            1, config.tile_rows, config.tile_keys, _SUMS, workers, self.full_row, "shared.dyn"
        )

    def flaw(
        self, config: PortableAttentionConfig, workload: Workload, device: Device
    ) -> str | None:
        if config.shared_bytes(workload.shape["dim"]) > device.shared_bytes:
            return "the tiles do not fit in shared memory"
        return super().flaw(config, workload, device)

    def waste(
        self, config: PortableAttentionConfig, workload: Workload, device: Device
    ) -> str | None:
        _, heads, kv_heads, queries, _, _ = workload.shape.values()
        if oversized(config.tile_rows, max(config.tile_rows // 2, 4), heads // kv_heads * queries):
            return "the tile is mostly padding"
        if config.blocks_per_sm > 1 and self.work(config, workload, device).tasks <= device.units:
            return "each task has an SM to itself already"
        return None

    def features(
        self, config: PortableAttentionConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        work, dim = self.work(config, workload, device), workload.shape["dim"]
        resident = min(device.shared_bytes // config.shared_bytes(dim), config.blocks_per_sm)
        per_sm = ceil_div(work.tasks, device.units)
        busy = 2 * dim * work.rows * work.keys / 24
        waits = 2000 + 2 * dim * work.keys / config.threads * 40
        cycles = work.steps * max(per_sm * busy, ceil_div(per_sm, resident) * (busy + waits))
        return {
            **self.counts(config, workload, device).features(),
            "resident_blocks": resident,
            "estimate_us": 4 + cycles / 1500,
        }

    def trace(
        self, config: PortableAttentionConfig, workload: Workload, device: Device
    ) -> PrimFunc:
        from tuner.schedules.cuda.portable.attention.kernel import schedule

        return schedule(workload, self.tiling(config, device), config.threads)
