"""The knobs of grouped products and experts on a CPU."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob

BLOCK_ROWS = 48  # of one expert, which share a task's columns of its weight while those are cached
PANEL_ROWS = 16  # of a quantised or a sparse weight, that are decoded at a time


@dataclass(frozen=True)
class ExpertsConfig(Config):
    tile_m: int = knob(1, 2, 4, 6)  # rows in registers; an expert's last few get a lower tile
    tile_n: int = knob(2, 3, 4)  # rows of w, or vectors of them if it is transposed
    columns: int = knob(24, 48, 96, 192, 384, 768)  # of a task
    prefetch: bool = knob(False, True)
