"""The knobs of the persistent Hopper GEMMs, and what follows from them."""

import math
from dataclasses import dataclass
from functools import cache

from tuner.schedules.cuda.layouts import ROW_BYTES, Box
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig, MainloopTraits
from tuner.schedules.knobs import knob

STAGES = (3, 4, 5, 6, 7, 8, 9, 10, 12, 16)


@dataclass(frozen=True)
class GemmConfig(MainloopConfig):
    tile_m: int = knob(64, 128, 192, 256)
    tile_n: int = knob(*range(16, 257, 16))
    stages: int = knob(*STAGES)
    cluster_m: int = knob(1, 2, 4)  # blocks stacked along M; they share a tile of w by multicast
    cluster_n: int = knob(1, 2, 4)  # blocks side by side along N; they share a tile of x
    # The raster swizzle: this many rows of clusters go down a column before the next one starts,
    # so that tiles in flight together share their operands in L2.
    group: int = knob(1, 4, 8, 16)
    ping_pong: bool = knob(False, True)  # two consumers alternate tiles, instead of sharing one
    evict_w: bool = knob(False, True)  # w is the first to leave L2
    early_start: bool = knob(False, True)  # programmatic dependent launch

    @property
    def family(self) -> tuple[int, ...]:
        return self.tile_m, self.tile_n

    @property
    def columns(self) -> int:
        return self.tile_m + self.tile_n - self.rows

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def consumers(self) -> int:
        """The number of consumer warpgroups."""
        return 2 if self.ping_pong or self.rows == 256 else self.rows // 64

    @property
    def registers(self) -> tuple[int, int]:
        """For each thread of the producer, and of a consumer, if there are several consumers."""
        return (40, 232) if self.consumers < 3 else (32, 160)

    @property
    def spare(self) -> int:
        """A consumer's registers that an epilogue needs for neither accumulators nor addresses."""
        return max(self.registers[1] - self.mma_tiles * self.columns // 2 - 72, 0)

    @property
    def mma_tiles(self) -> int:
        """The MMA tiles of 64 rows in one consumer's part of a tile."""
        return self.rows // 64 // (1 if self.ping_pong else self.consumers)

    @property
    def overlaps(self) -> bool:
        return self.mma_tiles == 1 and self.columns <= 128

    def slots(self, sms: int) -> int:
        """The number of clusters that run at once."""
        return base.clusters(sms, self.cluster)

    def boxes(self, traits: MainloopTraits) -> list[Box]:
        """The TMA stores of an MMA tile: for each warp, 128 bytes at a time and then the rest."""
        whole = self.tile_n * traits.out_bytes
        return [
            Box(byte // traits.out_bytes, width // traits.out_bytes, 16, width)
            for byte in range(0, whole, ROW_BYTES)
            for width in [min(whole - byte, ROW_BYTES)]
        ]

    def store_slots(self, traits: MainloopTraits) -> int:
        """How many boxes shared memory can stage: the whole tile's, if the stages leave room."""
        return _budget(self, traits)[0]

    def shared_bytes(self, traits: MainloopTraits) -> int:
        return _budget(self, traits)[1]


@dataclass(frozen=True)
class SwappedGemmConfig(GemmConfig):
    """w spans the accumulators' rows, so the two sides of the tile change places."""

    tile_m: int = knob(*range(16, 257, 16))
    tile_n: int = knob(64, 128, 192, 256)
    swapped = True

    def boxes(self, traits: MainloopTraits) -> list[Box]:
        """A whole warpgroup fills each box, which takes 4 KB at most."""
        rows = math.gcd(self.tile_m, 64 // traits.out_bytes)
        return [Box(row, rows, rows, 64 * traits.out_bytes) for row in range(0, self.tile_m, rows)]


@cache
def _budget(config: GemmConfig, traits: MainloopTraits) -> tuple[int, int]:
    boxes = config.boxes(traits)
    slot = boxes[0].nbytes * config.consumers * (1 if config.swapped else 4)
    pipeline = traits.shared_bytes(config.stages, config.tile_m, config.tile_n)
    # A lone consumer keeps few, since it may be leaving room for the next call's block.
    wanted = len(boxes) * config.mma_tiles if config.consumers > 1 else min(len(boxes), 2)
    count = max(min(wanted, (base.SHARED_BYTES - pipeline) // slot), 1)
    return count, pipeline + count * slot
