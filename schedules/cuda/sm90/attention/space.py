"""The space of attention on Hopper. One kernel implements all three algorithms."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

from tuner.ops import Operand, Workload, get_operator
from tuner.ops.attention.cache import Cache
from tuner.ops.attention.mask import Mask
from tuner.ops.attention.paged import WIDEST_HEAD
from tuner.schedules.common.attention import AttentionTemplate, Work, most_keys, most_queries, tiled
from tuner.schedules.common.tiling import ceil_div, half_padding, oversized, slowest
from tuner.schedules.cuda.layouts import lanes
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.attention.config import (
    MOST_TILES,
    RECORD_WORDS,
    STRIP,
    TILE_STEPS,
    AttentionConfig,
    Heads,
    PagedConfig,
)
from tuner.schedules.device import Device
from tuner.schedules.template import Counts, Features

_MOST_STRIDE = 2**31
_SHARED_BYTES_PER_CYCLE = 128


def _flaw(config: AttentionConfig, heads: Heads) -> str | None:
    if config.registers(heads) > config.roles(heads).consumer:
        return "the accumulators do not fit in registers"
    if config.shared_bytes(heads) > base.SHARED_BYTES:
        return "the stages do not fit in shared memory"
    if config.take_turns and config.consumers == 1:
        return "one consumer cannot ping-pong"
    if heads.is_fp8 and config.tile_keys % 32:
        return "fp8 is converted up to 32 keys at a time"
    return None


@cache
def _shortlist(
    kind: Any, heads: Heads, splits: bool
) -> dict[AttentionConfig, list[AttentionConfig]]:
    """Apply the pruning that holds at every size. An early start costs nothing here.

    Configs that divide the work alike suit the same sizes, so one of them stands for the others.
    """
    found = defaultdict(list)
    for config in kind.space():
        if (config.splits > 1) == splits and config.early_start and not _flaw(config, heads):
            found[replace(config, stages=4, take_turns=False)].append(config)
    return found


def _tiles(config: AttentionConfig, workload: Workload) -> tuple[int, int]:
    """Count the groups of packed heads in the whole batch, and the query tiles in each."""
    (batch, count, _, queries, _, _), heads = workload.shape.values(), Heads.of(workload)
    return batch * count // heads.packed, ceil_div(queries, config.tile_queries(heads))


def _supply_cycles(config: AttentionConfig, heads: Heads) -> float:
    """The least time in which the stages can supply a tile of k and one of v."""
    if not heads.is_fp8:
        return 2 * base.LOAD_CYCLES / (config.stages - 1)
    # In shared memory, a code is written and read, and so are its two bytes, for each consumer.
    codes = config.tile_keys * (heads.strips + heads.v_strips) * STRIP
    moved = codes * (4 + 2 * config.consumers) + config.rows * heads.dim * 2
    loads = 2 * base.LOAD_CYCLES / (config.code_stages(heads) - 1)
    return slowest(loads, moved / _SHARED_BYTES_PER_CYCLE + 200)


class HopperAttention(base.HopperTemplate[AttentionConfig], AttentionTemplate[AttentionConfig]):
    summary = "16-bit queries up to 256 wide: persistent, warp-specialised, TMA and wgmma"
    needs: ClassVar[tuple[str, ...]] = ("pdl", "tma", "wgmma")

    def __init__(self, op: str, algorithm: str) -> None:
        super().__init__(op, algorithm)
        self.splits = algorithm == "split_kv"

    def applies(self, workload: Workload, device: Device) -> bool:
        cache = Cache.of(workload)
        is_whole = cache.dim % lanes(cache.dtype) == cache.v_dim % lanes(cache.dtype) == 0
        suits_wgmma = workload.dtype in ("bf16", "fp16") and is_whole and cache.v_dim <= cache.dim
        strides = (t.strides()[0] for t in get_operator(self.op).inputs(workload)[:2])
        is_taken = suits_wgmma and self.takes_heads(cache) and max(strides) < _MOST_STRIDE
        return is_taken and super().applies(workload, device)

    def takes_heads(self, cache: Cache) -> bool:
        return cache.dim <= WIDEST_HEAD

    def flaw(self, config: AttentionConfig, workload: Workload, device: Device) -> str | None:
        if (config.splits > 1) != self.splits:
            return "split-KV, and no other algorithm, splits the keys"
        if self.overflows(config, workload):
            return "it has more tasks than it can count"
        own = self.block_flaw(config, Heads.of(workload), device)
        return own or super().flaw(config, workload, device)

    def block_flaw(self, config: AttentionConfig, heads: Heads, device: Device) -> str | None:
        return _flaw(config, heads)

    def overflows(self, config: AttentionConfig, workload: Workload) -> bool:
        packed_groups, tiles = _tiles(config, workload)
        return max(packed_groups * config.splits, config.section) * tiles > base.MAX_SIZE

    def shortlist(self, workload: Workload, device: Device) -> Sequence[AttentionConfig]:
        kind: Any = self.config_type
        groups = _shortlist(kind, Heads.of(workload), self.splits).items()
        return [
            own for like, each in groups if not self.waste(like, workload, device) for own in each
        ]

    def waste(self, config: AttentionConfig, workload: Workload, device: Device) -> str | None:
        if half_padding(config.tile_keys, workload.shape["keys"], 32):
            return "half of the tile is padding"
        return self.wasteful_block(config, workload) or self.wasteful_tasks(
            config, workload, device
        )

    def wasteful_block(self, config: AttentionConfig, workload: Workload) -> str | None:
        rows = Heads.of(workload).packed * most_queries(workload)
        if oversized(config.rows, max(config.rows - 64, 64), rows):
            return "a consumer would have no rows"
        if Heads.of(workload).is_fp8:
            return (
                "the stages of fp8 hide the loads, and need the room" if config.stages > 4 else None
            )
        if config.consumers > 1 and config.stages not in (4, 5, 6):
            return "the products set the pace, and two tiles each of k and v keep them fed"
        return None

    def wasteful_tasks(
        self, config: AttentionConfig, workload: Workload, device: Device
    ) -> str | None:
        (packed_groups, tiles), heads = _tiles(config, workload), Heads.of(workload)
        is_uneven = tiles > 1 and Mask.of(workload).causal
        if config.section > 1 and (not is_uneven or config.section >= 4 * packed_groups):
            return "a smaller section balances the SMs as well"
        if config.evict_kv and tiles * heads.group > heads.packed:
            return "another task still needs k and v"
        if config.splits > 1 and packed_groups * tiles * config.splits > 8 * device.units:
            return "a smaller split already evens out the waves"
        if config.splits > max(ceil_div(workload.shape["keys"], config.tile_keys), 2):
            return "some splits have no keys"
        return None

    def work(self, config: AttentionConfig, workload: Workload, device: Device) -> Work:
        heads = Heads.of(workload)
        tiles, steps = tiled(workload, config.tile_queries(heads), config.tile_keys)
        tiles *= workload.shape["heads"] // heads.packed
        tasks = self.tasks(config, tiles, device)
        return Work(tasks, max(steps / (tasks / tiles), 1), config.rows, config.tile_keys)

    def tasks(self, config: AttentionConfig, tiles: int, device: Device) -> int:
        """How many tasks so many tiles of rows are cut into."""
        return tiles * config.splits

    def longest_block(self, config: AttentionConfig, workload: Workload, device: Device) -> float:
        """The tiles of keys that the busiest block goes through."""
        work = self.work(config, workload, device)
        waves = ceil_div(work.tasks, device.units)
        if not (Mask.of(workload).causal and most_queries(workload) > 1):
            return waves * ceil_div(round(work.steps * config.splits), config.splits)
        # Tasks differ in length, and the last ones are short only if the sections are wide.
        uneven: float = 1 / config.section**0.5 if waves > 1 else 1
        return (max(work.tasks / device.units, 1) + uneven) * work.steps

    def counts(self, config: AttentionConfig, workload: Workload, device: Device) -> Counts:
        """The splits' results are written, read again, and combined."""
        counts = super().counts(config, workload, device)
        if not self.splits:
            return counts
        parts = 2 * (self.scratch_bytes(config, workload, device) or 0)
        return Counts(counts.traffic_bytes + parts, counts.synchronisations + 1)

    def memory_bytes(self, config: AttentionConfig, workload: Workload, device: Device) -> float:
        """Those that do not come from L2."""
        return get_operator(self.op).traffic(workload)

    def features(self, config: AttentionConfig, workload: Workload, device: Device) -> Features:
        work, heads = self.work(config, workload, device), Heads.of(workload)
        counts, waves = self.counts(config, workload, device), ceil_div(work.tasks, device.units)
        multiply = work.keys * (heads.dim + heads.v_strips * STRIP) / 32
        exponentials = work.keys * (1 + 2 * heads.changes_scores) * heads.halves / 2
        softmax = 4.4 * exponentials + heads.v_strips * STRIP / 2 + 150  # four a cycle
        step = slowest(
            config.consumers * multiply * (1 + 0.04 * (config.consumers > 1 > config.take_turns)),
            config.consumers * softmax,
            softmax + multiply * (1 if self.full_row else 0.6) + 200,
            counts.traffic_bytes / work.tasks / work.steps / base.L2_BYTES_PER_CYCLE,
            _supply_cycles(config, heads),
        )
        steps = self.longest_block(config, workload, device)
        cycles = steps * step + waves * (900 + 300 * (config.q_stages(heads) == 1)) + 1500
        scratch = self.scratch_bytes(config, workload, device) or 0
        spilled = max(scratch - device.cache_bytes / 2, 0)
        memory = self.memory_bytes(config, workload, device) + 2 * spilled
        combining_us = self.splits * (1.5 + scratch / base.MEMORY_BYTES_PER_US)
        busy_us = slowest(cycles / base.CYCLES_PER_US, memory / base.MEMORY_BYTES_PER_US)
        return counts.features() | {
            "scratch_bytes": scratch,
            "wave_fill": work.tasks / (waves * device.units),
            "estimate_us": base.launch_us(config.early_start) + combining_us + busy_us,
        }

    def scratch_bytes(
        self, config: AttentionConfig, workload: Workload, device: Device
    ) -> int | None:
        """Scratch holds each block's scores, or each split's rows with their maxima and totals."""
        (batch, heads, _, queries, keys, _), dim = workload.shape.values(), Cache.of(workload).v_dim
        if self.full_row:
            blocks = min(self.work(config, workload, device).tasks, device.units)
            return 4 * blocks * config.rows * ceil_div(keys, config.tile_keys) * config.tile_keys
        return 4 * config.splits * batch * heads * queries * (dim + 2) if self.splits else None

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        if operand.dtype in ("int32", "fp32", "uint8"):  # no TMA reads it
            return super().takes_layout(operand, strides, misalignment)
        steps = (step for step, size in zip(strides[:-1], operand.shape, strict=False) if size > 1)
        whole = all(step % lanes(operand.dtype) == 0 and 0 < step < _MOST_STRIDE for step in steps)
        aligned = len(strides) == 1 or (whole and not misalignment)
        return aligned and super().takes_layout(operand, strides, misalignment)

    def variant(self, workload: Workload, device: Device) -> dict[str, object]:
        return {**super().variant(workload, device), "group": Heads.of(workload).group}

    def trace_arguments(
        self, config: AttentionConfig, workload: Workload, device: Device
    ) -> tuple[object, ...]:
        return (self.full_row,)


class HopperPagedAttention(HopperAttention):
    summary = "the same on pages, with its work divided evenly on the device"
    config_type = PagedConfig

    def overflows(self, config: AttentionConfig, workload: Workload) -> bool:
        (batch, tokens, count, _, _, keys, _), heads = workload.shape.values(), Heads.of(workload)
        slots: int = config.slots(heads, batch, tokens, is_ragged := "q_starts" in workload.options)
        steps = ceil_div(keys + Cache.of(workload).page, config.tile_keys) + TILE_STEPS
        steps *= config.step_cost(is_ragged, config.rows)
        return slots >= MOST_TILES or count // heads.packed * slots * steps > base.MAX_SIZE // 2

    def wasteful_tasks(
        self, config: AttentionConfig, workload: Workload, device: Device
    ) -> str | None:
        if config.box_keys(page := Cache.of(workload).page) < min(page, 32):
            return "a tile of whole pages needs fewer copies"
        heads, is_ragged = Heads.of(workload), "q_starts" in workload.options
        if config.evict_kv and is_ragged:
            return "another task may still need k and v"
        threads = config.splits * (config.rows if is_ragged else heads.packed)
        if self.splits and (threads < 16 or (threads > 256 and config.splits > 2)):
            return "the combining threads do not match a tile's rows"
        if config.abreast and not self.splits:
            return "whole tiles are not cut"
        if config.abreast and is_ragged and heads.group == heads.packed:
            return "prompts gain nothing from reading a page's heads together"
        if config.waves > 1 and self.work(config, workload, device).steps < 8:
            return "the blocks would be too short"
        return None

    def tasks(self, config: AttentionConfig, tiles: int, device: Device) -> int:
        return tiles + (device.units * config.waves - 1) * self.splits

    def longest_block(self, config: AttentionConfig, workload: Workload, device: Device) -> float:
        """Without split-KV, a block may be dealt more than its share of long tiles."""
        work = self.work(config, workload, device)
        share = work.steps * work.tasks / device.units
        if self.splits:
            return share
        longest = most_keys(workload) / config.tile_keys
        return max(share + longest / config.waves**0.5, longest)

    def memory_bytes(self, config: AttentionConfig, workload: Workload, device: Device) -> float:
        """Spans start anywhere in a prompt's keys, so its tiles share only what L2 can keep."""
        least = super().memory_bytes(config, workload, device)
        if "q_starts" not in workload.options:  # each of these gains about 3%
            return least * (1.06 - 0.03 * (config.abreast + config.evict_kv))
        missed = min(least / config.waves / (16 * device.cache_bytes), 1) * self.splits
        asked = super(HopperAttention, self).counts(config, workload, device).traffic_bytes
        return max(least, missed * asked)

    def scratch_bytes(self, config: AttentionConfig, workload: Workload, device: Device) -> int:
        """The plan comes before each block's scores, or its two parts."""
        cache, keys = Cache.of(workload), workload.shape["keys"]
        scores = ceil_div(keys + -keys % cache.page, config.tile_keys) * config.tile_keys
        row = scores * self.full_row + 2 * (cache.v_dim + 2) * self.splits
        blocks = device.units * config.waves
        return 4 * ((blocks + MOST_TILES) * RECORD_WORDS + blocks * config.rows * row)


_ALGORITHMS = ("online", "full_row", "split_kv")
TEMPLATES = [
    *(HopperAttention("attention", name) for name in _ALGORITHMS),
    *(HopperPagedAttention("paged_attention", name) for name in _ALGORITHMS),
]
