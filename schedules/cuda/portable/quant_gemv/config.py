"""The knobs of the portable operators on a quantised weight."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class QuantConfig(Config):
    tile_m: int = knob(1, 2, 4, 8)
    panels: int = knob(1, 2, 4)  # of 16 rows of w in a block; a thread has a row of each
    split_k: int = knob(2, 4, 8, 16, 32)  # threads that share a row's steps


@dataclass(frozen=True)
class DequantizeConfig(Config):
    threads: int = knob(64, 128, 256)
