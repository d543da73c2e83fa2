"""The knobs of Hopper's grouped products and experts."""

import math
from dataclasses import dataclass

from tuner.ops.gemm.options import GemmSpec, spec_for
from tuner.ops.moe.options import ExpertsSpec
from tuner.schedules.cuda.layouts import ROW_BYTES, Box
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig, MainloopTraits
from tuner.schedules.device import Device
from tuner.schedules.knobs import knob

MOST_GROUPS = 1024  # whose ends a block keeps in shared memory, and the threads that sort
STORE_SLOTS = 2  # for each consumer


def as_gemm(spec: ExpertsSpec) -> GemmSpec:
    """The GEMM whose main loop multiplies by one expert."""
    options = spec.low_bit.options if spec.low_bit else {}
    if spec.w_scale == "block":
        options = {"x_scale": "block", "w_scale": "block"}
    return spec_for(spec.w_dtype, "2:4" if spec.sparse else "dense", (*options.items(),))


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

    def registers(self, traits: MainloopTraits) -> int:
        """About as many as a consumer's thread needs."""
        partial = self.tile_m // 2 * traits.promotes + self.tile_m // 4 * traits.blocked
        return self.tile_m + partial + 2 * traits.weight_registers + 40

    def shared_bytes(self, traits: MainloopTraits) -> int:
        slots = self.consumers * STORE_SLOTS * self.boxes[0].nbytes
        scales = self.stages * (self.tile_m + 4) * 4 * traits.blocked
        stages = traits.shared_bytes(self.stages, self.tile_m, self.tile_n)
        return stages + scales + slots + 4 * MOST_GROUPS

    def slots(self, traits: MainloopTraits, device: Device) -> int:
        """The blocks that run at once. An SM may hold two that have a consumer each."""
        has_room = 2 * self.shared_bytes(traits) + 1024 <= device.shared_bytes
        return device.units * (
            1 + (self.consumers == 1 and has_room and self.registers(traits) <= 168)
        )
