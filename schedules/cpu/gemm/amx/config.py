"""The knobs of the GEMM on AMX."""

from dataclasses import dataclass

from tuner.schedules.cpu.gemm.panel.blocking import Blocking, Side
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config, knob

SIDE = 16  # a tile register has so many rows, each of so many words


@dataclass(frozen=True)
class AmxConfig(Config):
    vector_axis: str = knob("m", "n")  # that side's operand is turned into panels
    rows: int = knob(16, 32)  # of the other, in a tile of accumulators
    vectors: int = knob(1, 2)  # of 16 accumulators, in each of its rows
    row_tiles: int = knob(1, 4, 16, 64)  # the most such tiles of a task
    vector_tiles: int = knob(1, 2, 4, 8, 16)
    tile_k: int = knob(128, 256, 512, 1024, 2048)  # words
    prefetch: bool = knob(False, True)

    def blocking(self, device: Device) -> Blocking:
        sides = Side(self.rows, self.row_tiles), Side(self.vectors * SIDE, self.vector_tiles)
        return Blocking(self.vector_axis == "n", *sides, SIDE, self.tile_k)
