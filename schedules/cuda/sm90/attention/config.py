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
# In the plan of a paged batch: the most tiles of queries, the words of a record, and what starting
# and ending a tile costs, in tiles of keys.
MOST_TILES, RECORD_WORDS, TILE_STEPS = 8192, 8, 2


@dataclass(frozen=True)
class Roles:
    """A block's warpgroups, and the registers of a thread in each role."""

    warpgroups: int
    producer: int
    consumer: int


_ROLES = {1: Roles(2, 255, 255), 2: Roles(3, 40, 232), 3: Roles(4, 32, 160)}  # by consumers


@dataclass(frozen=True)
class Heads:
    """What a kernel knows of its workload's heads."""

    dim: int
    group: int  # query heads for each KV head
    v_dim: int  # at most `dim`
    changes_scores: bool

    @classmethod
    def of(cls, workload: Workload) -> Self:
        shape, variant = workload.shape, Variant.of(workload)
        group = shape["heads"] // shape["kv_heads"]
        return cls(shape["dim"], group, variant.cache.v_dim, variant.changes_scores)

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

    def tile_bytes(self, rows: int) -> int:
        return self.strips * rows * ROW_BYTES


@dataclass(frozen=True)
class AttentionConfig(Config):
    consumers: int = knob(1, 2, 3)  # warpgroups, with 64 rows each
    tile_keys: int = knob(32, 64, 80, 96, 112, 128, 144, 160, 176, 192, 256)
    stages: int = knob(3, 4, 5, 6, 8, 12)  # each holds a tile of k, or of v
    splits: int = knob(1, 2, 3, 4, 6, 8, 11, 16, 22, 32, 44, 64)  # of each tile's keys
    # This many heads go through their tiles together, longest first. More balance the SMs better,
    # and fewer keep their keys in L2.
    section: int = knob(1, 4, 16, 64)
    take_turns: bool = knob(False, True)  # ping-pong: one multiplies during another's softmax
    evict_kv: bool = knob(False, True)  # k and v are the first to leave L2
    early_start: bool = knob(False, True)  # programmatic dependent launch

    @property
    def family(self) -> tuple[int, ...]:
        return self.consumers, self.tile_keys, self.splits

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    def tile_queries(self, heads: Heads) -> int:
        return self.rows // heads.packed

    def roles(self, heads: Heads) -> Roles:
        return _ROLES[self.consumers]

    def registers(self, heads: Heads) -> int:
        """Estimate a thread's registers: the output, a tile's scores, the last tile's P, and 30."""
        others = 30 + _MODIFYING_REGISTERS * heads.changes_scores
        return heads.v_strips * STRIP // 2 + self.tile_keys * 3 // 4 + others

    def shared_bytes(self, heads: Heads, q_stages: int = 1) -> int:
        rows = q_stages * self.rows + self.stages * self.tile_keys
        return heads.tile_bytes(rows) + _BARRIER_BYTES

    def q_stages(self, heads: Heads) -> int:
        """With two stages, the next task's queries load while this task runs."""
        return 1 + (self.shared_bytes(heads, 2) <= SHARED_BYTES)

    def box_keys(self, page: int) -> int:
        """The keys that one copy from a paged cache brings."""
        return math.gcd(page, self.tile_keys)

    def slots(self, heads: Heads, batch: Any, tokens: Any, is_ragged: bool) -> Any:
        """The most tiles of queries that a paged batch may have."""
        return tokens // self.tile_queries(heads) + batch + 1 if is_ragged else batch


@dataclass(frozen=True)
class PagedConfig(AttentionConfig):
    # The device decides where keys are split. The parts of a tile are combined so many at a time.
    splits: int = knob(1, 2, 4, 16)
    section: int = knob(1)
