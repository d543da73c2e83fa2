"""The knobs of attention on Hopper, and what follows from them."""

from dataclasses import dataclass
from typing import Self

from tuner.ops import Workload
from tuner.schedules.common.tiling import ceil_div
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.sm90.base import SHARED_BYTES
from tuner.schedules.knobs import Config, knob

STRIP = ROW_BYTES // 2  # columns of a head in one swizzled box
# For each count of consumers: the registers of a producer's thread, and of theirs.
REGISTERS = {1: (255, 255), 2: (40, 232), 3: (32, 160)}
_BARRIER_BYTES = 256


@dataclass(frozen=True)
class Heads:
    """What a kernel knows of its workload's heads."""

    dim: int
    group: int  # query heads for each KV head

    @classmethod
    def of(cls, workload: Workload) -> Self:
        shape = workload.shape
        return cls(shape["dim"], shape["heads"] // shape["kv_heads"])

    @property
    def strips(self) -> int:
        return ceil_div(self.dim, STRIP)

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

    def registers(self, heads: Heads) -> int:
        """Estimate a thread's registers: the output, a tile's scores, the last tile's P, and 30."""
        return heads.strips * STRIP // 2 + self.tile_keys * 3 // 4 + 30

    def shared_bytes(self, heads: Heads, q_stages: int = 1) -> int:
        rows = q_stages * self.rows + self.stages * self.tile_keys
        return heads.tile_bytes(rows) + _BARRIER_BYTES

    def q_stages(self, heads: Heads) -> int:
        """With two stages, the next task's queries load while this task runs."""
        return 1 + (self.shared_bytes(heads, 2) <= SHARED_BYTES)
