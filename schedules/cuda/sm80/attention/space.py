"""The space of attention for sm_80 and later. It divides its work as Hopper's does."""

from collections.abc import Sequence
from typing import Any

from tuner.ops import Workload
from tuner.ops.attention.cache import Cache
from tuner.schedules.common.attention import most_queries
from tuner.schedules.common.tiling import ceil_div, half_padding, slowest
from tuner.schedules.cuda.sm80 import rates
from tuner.schedules.cuda.sm80.attention.config import FlashConfig, PagedFlashConfig
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.attention.config import Heads
from tuner.schedules.cuda.sm90.attention.space import HopperAttention, HopperPagedAttention
from tuner.schedules.device import Device
from tuner.schedules.template import Features

_MOST_SEQUENCES = 32


class FlashAttention(HopperAttention):
    family = "ampere"
    yields_to: str | None = "wgmma"
    summary = "16-bit queries up to 256 wide: cp.async and mma.sync, with 16 or 32 rows to a warp"
    needs = ("mma",)
    config_type: Any = FlashConfig

    def block_flaw(self, config: Any, heads: Heads, device: Device) -> str | None:
        if config.threads not in (128, 256):
            return "a block has four or eight warps"
        if config.registers(heads) > 255:
            return "the accumulators do not fit in registers"
        if config.shared_bytes(heads) > device.shared_bytes:
            return "the stages do not fit in shared memory"
        return None

    def shortlist(self, workload: Workload, device: Device) -> Sequence[Any]:
        """An early start costs nothing, where the card has it."""
        return [own for own in self.config_type.space() if own.early_start == device.has("pdl")]

    def wasteful_block(self, config: Any, workload: Workload) -> str | None:
        if half_padding(config.rows, Heads.of(workload).packed * most_queries(workload), 64):
            return "half of the warps would have no rows"
        if config.consumers > 1 and config.stages > 4:
            return "the products set the pace, and two tiles each of k and v keep them fed"
        return None

    def features(self, config: Any, workload: Workload, device: Device) -> Features:
        work, heads = self.work(config, workload, device), Heads.of(workload)
        counts = self.counts(config, workload, device)
        resident = rates.resident(
            config.threads, config.registers(heads), config.shared_bytes(heads), device
        )
        sharing = min(resident, ceil_div(work.tasks, device.units))
        products = work.rows * work.keys * (heads.dim + heads.v_dim) / (16 * 8 * 16)
        softmax = work.rows * work.keys / 12 * (1 + 2 * heads.changes_scores)
        step = slowest(
            products * rates.MMA_CYCLES + softmax / min(sharing * config.threads / 128, 2),
            products * 256 / config.row_tiles / rates.SHARED_BYTES_PER_CYCLE,
            counts.traffic_bytes / work.tasks / work.steps / rates.L2_BYTES_PER_CYCLE,
            rates.LOAD_CYCLES / (config.stages - 1) / sharing,
        )
        waves = ceil_div(work.tasks, device.units * resident)
        cycles = self.longest_block(config, workload, device) * step + waves * rates.LOAD_CYCLES
        scratch = self.scratch_bytes(config, workload, device) or 0
        memory_us = self.memory_bytes(config, workload, device) / rates.MEMORY_BYTES_PER_US
        combining_us = self.splits * (2.5 + scratch / rates.MEMORY_BYTES_PER_US)
        busy_us = slowest(cycles / rates.CYCLES_PER_US, memory_us)
        return counts.features() | {
            "scratch_bytes": scratch,
            "resident_blocks": resident,
            "wave_fill": work.tasks / (waves * resident * device.units),
            "estimate_us": base.launch_us(config.early_start) + combining_us + busy_us,
        }

    def trace_arguments(
        self, config: Any, workload: Workload, device: Device
    ) -> tuple[object, ...]:
        return ()


class PagedFlashAttention(FlashAttention, HopperPagedAttention):
    summary = "the same on pages, with its work divided evenly on the device"
    config_type: Any = PagedFlashConfig


class PagedDecoding(FlashAttention):
    summary = "a few sequences that decode: no plan, and each is cut into as many parts"
    yields_to = None

    def __init__(self) -> None:
        super().__init__("paged_attention", "split_kv")
        self.name = "ampere.paged_decode_split_kv"

    def applies(self, workload: Workload, device: Device) -> bool:
        return Heads.of(workload).has_one_query and super().applies(workload, device)

    def overflows(self, config: Any, workload: Workload) -> bool:
        return False  # the limit on scratch is lower

    def wasteful_tasks(self, config: Any, workload: Workload, device: Device) -> str | None:
        if workload.shape["batch"] > _MOST_SEQUENCES:
            return "a plan's launch would be a small share of the time"
        parts = workload.shape["heads"] // Heads.of(workload).packed * config.splits
        if 2 * parts < min(device.units, 128):
            return "one long sequence among short ones would leave most SMs idle"
        if parts > 2 * device.units and config.splits > 2:
            return "half as many parts of one sequence fill the SMs"
        return "each head has one tile" if config.section > 1 else None

    def scratch_bytes(self, config: Any, workload: Workload, device: Device) -> int:
        rows = workload.shape["batch"] * workload.shape["heads"]
        return int(4 * config.splits * rows * (Cache.of(workload).v_dim + 2))


TEMPLATES = [
    kind(op, algorithm)
    for kind, op in ((FlashAttention, "attention"), (PagedFlashAttention, "paged_attention"))
    for algorithm in ("online", "split_kv")
] + [PagedDecoding()]
