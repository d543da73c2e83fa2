"""The knobs of Hopper's grouped products and experts."""

import math
from dataclasses import dataclass

from tuner.ops.gemm.options import GemmSpec, spec_for
from tuner.ops.moe.options import ExpertsSpec
from tuner.schedules.cuda.layouts import ROW_BYTES, Box
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig, MainloopTraits
from tuner.schedules.device import Device
from tuner.schedules.knobs import knob

MOST_GROUPS = 1024  # whose ends a block keeps in shared memory, and the threads that sort
_HALF_BYTES = (base.SHARED_BYTES - 1024) // 2  # the driver keeps 1 KB for each block


def as_gemm(spec: ExpertsSpec) -> GemmSpec:
    """The GEMM whose main loop multiplies by one expert."""
    options = spec.low_bit.options if spec.low_bit else {}
    if spec.w_scale == "block":
        options = {"x_scale": "block", "w_scale": "block"}
    return spec_for(spec.w_dtype, "2:4" if spec.sparse else "dense", (*options.items(),))


@dataclass(frozen=True)
class ExpertsConfig(MainloopConfig):
    """A group may have few rows, so they span the accumulators' columns."""

    tile_m: int = knob(16, 32, 48, 64, 96, 128, 144, 160, 192)
    tile_n: int = knob(128, 256)  # rows of w; a consumer has two MMA tiles, or a gate and its up
    stages: int = knob(3, 4, 5, 6, 8, 10)
    cluster_m: int = knob(1, 2)  # blocks on one group's rows; they share a tile of w by multicast
    gathers: bool = knob(False, True)  # the first product reads tokens in place, and not a copy
    evict_w: bool = knob(False, True)  # w is the first to leave L2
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
    def accumulators(self) -> tuple[int, int]:
        """The rows of all of a block's MMA tiles, and their columns."""
        return self.tile_n, self.tile_m

    def boxes_of(self, parts: int) -> list[Box]:
        """The stores of an MMA tile, if a column of y takes so many of the product."""
        return self.boxes

    def registers(self, traits: MainloopTraits) -> int:
        """About as many as a consumer's thread needs."""
        partial = self.tile_m // 2 * traits.promotes + self.tile_m // 4 * traits.blocked
        return self.tile_m + partial + 2 * traits.weight_registers + 40

    def split_registers(self, traits: MainloopTraits, is_gathering: bool) -> tuple[int, int]:
        """For each thread of the producers, who need more to gather, and of two consumers."""
        return (56, 224) if is_gathering and self.registers(traits) <= 200 else (40, 232)

    def blocks(self, traits: MainloopTraits) -> int:
        """On each SM, which may hold two that have a consumer each."""
        has_room = self._beside_slots(traits) + 2 * self._slot_bytes <= _HALF_BYTES
        return 1 + (self.consumers == 1 and has_room and self.registers(traits) <= 168)

    def store_slots(self, traits: MainloopTraits) -> int:
        """For each consumer: its whole tile's boxes, if the stages leave room."""
        budget = _HALF_BYTES if self.blocks(traits) == 2 else base.SHARED_BYTES
        room = (budget - self._beside_slots(traits)) // self._slot_bytes
        return max(min(room, 2 * len(self.boxes)), 1)

    def shared_bytes(self, traits: MainloopTraits) -> int:
        return self._beside_slots(traits) + self.store_slots(traits) * self._slot_bytes

    def slots(self, traits: MainloopTraits, device: Device) -> int:
        """The clusters that run at once."""
        return base.clusters(device.units, self.cluster_m) * self.blocks(traits)

    @property
    def _slot_bytes(self) -> int:
        return self.consumers * self.boxes[0].nbytes

    def _beside_slots(self, traits: MainloopTraits) -> int:
        scales = self.stages * (self.tile_m + 4) * 4 * traits.blocked
        return traits.shared_bytes(self.stages, self.tile_m, self.tile_n) + scales + 4 * MOST_GROUPS


@dataclass(frozen=True)
class UnswappedConfig(ExpertsConfig):
    """Each consumer has all rows of x, in MMA tiles of 128 columns."""

    tile_m: int = knob(64, 128)
    tile_n: int = knob(256)
    stages: int = knob(3, 4, 5)
    swapped = False

    @property
    def overlaps(self) -> bool:
        return self.tile_m == 64

    @property
    def boxes(self) -> list[Box]:
        return [Box(first, 64, 16, ROW_BYTES) for first in (0, 64)]

    @property
    def accumulators(self) -> tuple[int, int]:
        return 2 * self.tile_m, 128

    def boxes_of(self, parts: int) -> list[Box]:
        return self.boxes[: 2 // parts]

    def registers(self, traits: MainloopTraits) -> int:
        return 3 * 64 + 32

    def split_registers(self, traits: MainloopTraits, is_gathering: bool) -> tuple[int, int]:
        return (56, 224) if is_gathering else (40, 232)

    @property
    def _slot_bytes(self) -> int:
        return 4 * super()._slot_bytes  # each warp has its own
