"""The knobs of the Hopper GEMV."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob

LOAD_BYTES = 64  # of each row, by one instruction of a warp


@dataclass(frozen=True)
class GemvConfig(Config):
    tile_m: int = knob(8, 16)
    tile_n: int = knob(16, 32)  # rows of w in a block
    warps: int = knob(2, 4, 8, 16)  # they split K between them
    loads: int = knob(2, 4, 8)  # in flight per thread, for each row
    evict_w: bool = knob(False, True)  # w is the first to leave L2
    early_start: bool = knob(False, True)  # programmatic dependent launch

    @property
    def registers(self) -> int:
        return (self.tile_m + self.tile_n) // 2 * self.loads + 32
