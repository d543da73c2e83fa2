"""The knobs of the CPU's panel GEMM."""

from dataclasses import dataclass

from tuner.schedules.cpu.gemm.panel.blocking import Blocking, Side
from tuner.schedules.device import Device, vector_lanes
from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class PanelConfig(Config):
    vector_axis: str = knob("m", "n")  # that side's operand is turned into panels
    rows: int = knob(1, 2, 4, 6, 8, 12)  # of the register tile: one broadcast word each
    vectors: int = knob(1, 2, 3, 4)  # in each of its rows
    row_tiles: int = knob(1, 8, 32, 96, 192)  # the most register tiles of a task
    vector_tiles: int = knob(1, 2, 4, 8)
    tile_k: int = knob(128, 256, 512, 1024, 2048)  # words
    prefetch: bool = knob(False, True)

    def blocking(self, device: Device) -> Blocking:
        lanes = vector_lanes(device)
        sides = Side(self.rows, self.row_tiles), Side(self.vectors * lanes, self.vector_tiles)
        return Blocking(self.vector_axis == "n", *sides, lanes, self.tile_k)
