"""The knobs of attention on Hopper, and what follows from them."""

import math
from dataclasses import dataclass
from typing import Any, Self

from tuner.ops import Workload
from tuner.ops.attention.variant import Variant
from tuner.schedules.common.tiling import ceil_div
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.sm90.base import SHARED_BYTES
from tuner.schedules.knobs import Config, knob

STRIP = ROW_BYTES // 2  # columns of a head in one swizzled box
_BARRIER_BYTES = 256
_MODIFYING_REGISTERS = 16
_LEAST_CODE_STAGES, _MOST_CODE_STAGES = 3, 16
# In the plan of a paged batch: the most tiles of queries, the words of a record, and what starting
# and ending a tile costs, in tiles of keys.
MOST_TILES, RECORD_WORDS, TILE_STEPS = 8192, 8, 2


@dataclass(frozen=True)
class Roles:
    """A block's warpgroups, and the registers of a thread in each role."""

    warpgroups: int
    producer: int
    consumer: int
    converter: int = 0
    converters: int = 0  # warpgroups that turn an fp8 cache into 16 bits


# For each count of consumers that leaves registers for the other roles.
_ROLES = {1: Roles(2, 255, 255), 2: Roles(3, 40, 232), 3: Roles(4, 32, 160)}
_FP8_ROLES = {1: Roles(4, 80, 256, 88, 2), 2: Roles(4, 40, 208, 56, 1)}
# No wgmma may need more registers than a thread starts with, so 256 columns allow three warpgroups.
_WIDE_FP8_ROLES = {1: Roles(3, 80, 256, 160, 1)}
_NO_ROOM = Roles(0, 0, 0)


@dataclass(frozen=True)
class Heads:
    """What a kernel knows of its workload's heads."""

    dim: int
    group: int  # query heads for each KV head
    v_dim: int  # at most `dim`
    changes_scores: bool
    code_step: int  # a row of fp8 in shared memory is a multiple of so many bytes; 0 for 16 bits
    has_one_query: bool  # in each sequence, at every size

    @classmethod
    def of(cls, workload: Workload) -> Self:
        shape, variant = workload.shape, Variant.of(workload)
        group = shape["heads"] // shape["kv_heads"]
        cache = variant.cache
        step = STRIP if cache.page > 1 else 2 * STRIP  # a copy must land on a multiple of 128
        fp8_step = step * (cache.dtype == "fp8")
        one_query = "pages" in shape and "q_starts" not in workload.options
        return cls(shape["dim"], group, cache.v_dim, variant.changes_scores, fp8_step, one_query)

    @property
    def is_fp8(self) -> bool:
        return self.code_step > 0

    @property
    def strips(self) -> int:
        return ceil_div(self.dim, STRIP)

    @property
    def v_strips(self) -> int:
        return ceil_div(self.v_dim, STRIP)

    @property
    def packed(self) -> int:
        """Packed GQA: the heads that share a tile, which has a row for each head and query."""
        return next(count for count in range(min(self.group, 64), 0, -1) if self.group % count == 0)

    @property
    def halves(self) -> int:
        """How many of a thread's two rows get a softmax. Only fp8 arrives too fast to waste one."""
        return 1 if self.is_fp8 and self.has_one_query and self.packed <= 8 else 2

    def tile_bytes(self, rows: int) -> int:
        return self.strips * rows * ROW_BYTES

    def code_bytes(self, strips: int) -> int:
        """The width in shared memory of a row of an fp8 cache."""
        return ceil_div(strips * STRIP, self.code_step) * self.code_step


@dataclass(frozen=True)
class AttentionConfig(Config):
    consumers: int = knob(1, 2, 3)  # warpgroups, with 64 rows each
    tile_keys: int = knob(32, 64, 80, 96, 112, 128, 144, 160, 176, 192, 256)
    stages: int = knob(3, 4, 5, 6, 8, 12)  # each holds a tile of k, or of v, in 16 bits
    splits: int = knob(1, 2, 3, 4, 6, 8, 11, 16, 22, 32, 44, 64)  # of each tile's keys
    # This many heads go through their tiles together, longest first. More balance the SMs better,
    # and fewer keep their keys in L2.
    section: int = knob(1, 4, 16, 64)
    take_turns: bool = knob(False, True)  # ping-pong: one multiplies during another's softmax
    evict_kv: bool = knob(False, True)  # k and v are the first to leave L2
    early_start: bool = knob(False, True)  # programmatic dependent launch
    waves = 1
    abreast = False

    @property
    def family(self) -> tuple[int, ...]:
        return self.consumers, self.tile_keys, self.splits

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    def tile_queries(self, heads: Heads) -> int:
        return self.rows // heads.packed

    def roles(self, heads: Heads) -> Roles:
        if not heads.is_fp8:
            return _ROLES[self.consumers]
        is_wide = max(self.tile_keys, heads.v_strips * STRIP) == 256
        return (_WIDE_FP8_ROLES if is_wide else _FP8_ROLES).get(self.consumers, _NO_ROOM)

    def registers(self, heads: Heads) -> int:
        """Estimate a thread's registers: the output, a tile's scores, the last tile's P, and 30."""
        others = 30 + _MODIFYING_REGISTERS * heads.changes_scores
        return heads.v_strips * STRIP // 2 + self.tile_keys * 3 // 4 + others

    def shared_bytes(self, heads: Heads, q_stages: int = 1) -> int:
        rows = q_stages * self.rows + self.stages * self.tile_keys
        codes = _LEAST_CODE_STAGES * self._code_stage_bytes(heads) if heads.is_fp8 else 0
        return heads.tile_bytes(rows) + codes + _BARRIER_BYTES

    def _code_stage_bytes(self, heads: Heads) -> int:
        return self.tile_keys * heads.code_bytes(heads.strips) + 16  # with its two barriers

    def code_stages(self, heads: Heads) -> int:
        """Tiles of an fp8 cache land in stages of their own, which fill the memory that is left."""
        left = SHARED_BYTES - self.shared_bytes(heads, self.q_stages(heads))
        return min(_LEAST_CODE_STAGES + left // self._code_stage_bytes(heads), _MOST_CODE_STAGES)

    def q_stages(self, heads: Heads) -> int:
        """With two stages, the next task's queries load while this task runs."""
        return 1 + (self.shared_bytes(heads, 2) <= SHARED_BYTES)

    def box_keys(self, page: int) -> int:
        """The keys that one copy from a paged cache brings."""
        return math.gcd(page, self.tile_keys)

    def may_idle(self, is_ragged: bool) -> bool:
        """Whether a consumer may have no rows in a tile of a paged batch."""
        return is_ragged and self.rows > 64

    def step_cost(self, is_ragged: bool, rows: Any) -> Any:
        """The length of a step in a plan: a unit for the loads, and one for each busy consumer."""
        return (rows - 1) // 64 + 2 if self.may_idle(is_ragged) else 1

    def slots(self, heads: Heads, batch: Any, tokens: Any, is_ragged: bool) -> Any:
        """The most tiles of queries that a paged batch may have."""
        return tokens // self.tile_queries(heads) + batch + 1 if is_ragged else batch


@dataclass(frozen=True)
class PagedConfig(AttentionConfig):
    # The device decides where keys are split. The parts of a tile are combined so many at a time.
    splits: int = knob(1, 2, 4, 16)
    section: int = knob(1)
    waves: int = knob(1, 2, 4, 8)  # blocks for each SM; a wave's few heads keep their keys in L2
    abreast: bool = knob(False, True)  # all heads are cut alike, and read a page at the same time
