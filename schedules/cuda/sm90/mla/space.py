"""The space of latent attention (MLA) on Hopper."""

from dataclasses import replace

from tuner.ops import Workload
from tuner.ops.attention.cache import Cache
from tuner.ops.attention.paged import WIDEST_HEAD, is_latent
from tuner.schedules.common.tiling import slowest
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.attention.config import STRIP, AttentionConfig, Heads
from tuner.schedules.cuda.sm90.attention.space import HopperPagedAttention
from tuner.schedules.cuda.sm90.mla.config import MlaConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Counts, Features

_MOST_DIM, _MOST_V_DIM = 768, 512


class HopperMla(HopperPagedAttention):
    summary = "paged heads over 256 wide, as MLA has: two warpgroups divide the output's columns"
    config_type = MlaConfig

    def __init__(self, algorithm: str) -> None:
        super().__init__("paged_attention", algorithm)
        self.name = f"{self.family}.paged_mla_{algorithm}"

    def takes_heads(self, cache: Cache) -> bool:
        """Each consumer has whole strips of v, and no warps are left to convert fp8."""
        is_whole = cache.v_dim % (2 * STRIP) == 0 and cache.dtype != "fp8"
        return is_whole and cache.v_dim <= _MOST_V_DIM and cache.dim <= _MOST_DIM

    def wasteful_block(self, config: AttentionConfig, workload: Workload) -> str | None:
        if workload.shape["dim"] <= WIDEST_HEAD:
            return "one consumer's registers hold the whole output"
        heads = Heads.of(workload)
        if self.splits and not config.abreast and heads.group > heads.packed:
            return "the groups of a KV head would each read its keys from memory"
        return None

    def counts(self, config: AttentionConfig, workload: Workload, device: Device) -> Counts:
        """Values that lie in the keys are not read again."""
        counts, work = super().counts(config, workload, device), self.work(config, workload, device)
        values = round(work.tasks * work.steps * work.keys * 2 * Cache.of(workload).v_dim)
        return replace(counts, traffic_bytes=counts.traffic_bytes - values * is_latent(workload))

    def features(self, config: AttentionConfig, workload: Workload, device: Device) -> Features:
        """A step's products and its softmax follow one another. Under 64 keys, QK waits for q."""
        heads, keys = Heads.of(workload), config.tile_keys
        step = (max(keys, 32 + keys / 2) * heads.dim + keys * heads.v_dim) / 32 + 4.4 * keys + 300
        cycles = self.longest_block(config, workload, device) * step + 2400
        memory_us = self.memory_bytes(config, workload, device) / base.MEMORY_BYTES_PER_US
        busy_us = slowest(cycles / base.CYCLES_PER_US, memory_us) + 3 * self.splits
        estimate_us = base.launch_us(config.early_start) + busy_us
        return {**super().features(config, workload, device), "estimate_us": estimate_us}

    def trace_arguments(
        self, config: AttentionConfig, workload: Workload, device: Device
    ) -> tuple[object, ...]:
        return ()


TEMPLATES = [HopperMla("online"), HopperMla("split_kv")]
