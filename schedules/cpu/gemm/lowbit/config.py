"""The knobs of the CPU GEMM for low-bit weights."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob

LANES = 16  # words that hold two rows' codes: four of each of four threads


@dataclass(frozen=True)
class LowBitConfig(Config):
    tile_m: int = knob(1, 2, 4, 8)  # rows of x that share the decoding
    tile_n: int = knob(16, 32, 64)  # rows of w for a task
    prefetch: bool = knob(False, True)  # of the next block
