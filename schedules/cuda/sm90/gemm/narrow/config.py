"""The knobs of the Hopper GEMM for few rows."""

from dataclasses import dataclass

from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig, MainloopTraits
from tuner.schedules.device import Device
from tuner.schedules.knobs import knob

TILE_ROWS = (8, 16, 32, *range(64, 257, 16))
ROW_PADDING = 4  # floats after each row of partial sums, which spread a warp's writes over banks


@dataclass(frozen=True)
class NarrowGemmConfig(MainloopConfig):
    """wgmma's result is at least 64 rows high but may be 8 wide, so y's tile is transposed."""

    tile_m: int = knob(*TILE_ROWS)
    tile_n: int = knob(64, 128)  # a warpgroup for each 64
    stages: int = knob(3, 4, 5, 6, 8, 10, 12, 16)
    split_k: int = knob(1, 2, 3, 4, 6, 8)  # the blocks of a cluster, which share one tile
    evict_w: bool = knob(False, True)  # w is the first to leave L2
    early_start: bool = knob(False, True)  # programmatic dependent launch
    swapped = True

    @property
    def family(self) -> tuple[int, ...]:
        return self.tile_m, self.tile_n, self.split_k

    @property
    def partial_bytes(self) -> int:
        return self.tile_m * (self.tile_n + ROW_PADDING) * 4

    @property
    def overlaps(self) -> bool:
        return self.tile_m <= 64

    def shared_bytes(self, traits: MainloopTraits) -> int:
        """The split-K partial sums reuse the stages' memory, and so add nothing."""
        scales = self.stages * (self.tile_m + 4) * 4 * traits.blocked
        return traits.shared_bytes(self.stages, self.tile_m, self.tile_n) + scales

    def resident(self, traits: MainloopTraits, device: Device) -> int:
        """Blocks that an SM holds; each costs it 1 KB of shared memory more than it asks for."""
        copies = 1 + traits.promotes * (2 if self.overlaps else 1)
        each = self.tile_m // 2 * copies + 40 + traits.weight_registers
        registers = (self.tile_n * 2 + 32) * each
        by_memory = (device.shared_bytes + 1024) // (self.shared_bytes(traits) + 1024)
        return max(min(by_memory, 65536 // registers), 1)
