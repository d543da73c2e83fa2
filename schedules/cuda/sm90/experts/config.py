"""The knobs of Hopper's grouped products and experts."""

import math
from dataclasses import dataclass

from tuner.schedules.cuda.layouts import ROW_BYTES, Box
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig
from tuner.schedules.device import Device
from tuner.schedules.knobs import knob

MOST_GROUPS = 1024  # whose ends a block keeps in shared memory, and the threads that sort
STORE_SLOTS = 2  # for each consumer


@dataclass(frozen=True)
class ExpertsConfig(MainloopConfig):
    """A group may have few rows, so they span the accumulators' columns."""

    tile_m: int = knob(16, 32, 64, 96, 128)
    tile_n: int = knob(128, 256)  # rows of w; a consumer has two MMA tiles, or a gate and its up
    stages: int = knob(3, 4, 5, 6, 8, 10)
    early_start: bool = knob(False, True)  # programmatic dependent launch
    swapped = True

    @property
    def family(self) -> tuple[int, ...]:
        return self.tile_m, self.tile_n

    @property
    def overlaps(self) -> bool:
        return False

    @property
    def consumers(self) -> int:
        return self.tile_n // 128

    @property
    def boxes(self) -> list[Box]:
        rows = math.gcd(self.tile_m, 32)
        return [Box(row, rows, rows, ROW_BYTES) for row in range(0, self.tile_m, rows)]

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * ROW_BYTES

    @property
    def shared_bytes(self) -> int:
        slots = self.consumers * STORE_SLOTS * self.boxes[0].nbytes
        return self.stages * (self.stage_bytes + 16) + slots + 4 * MOST_GROUPS

    def slots(self, device: Device) -> int:
        """The blocks that run at once. An SM has the registers for two with a consumer each."""
        has_two = self.consumers == 1 and 2 * self.shared_bytes + 1024 <= device.shared_bytes
        return device.units * (1 + has_two)
