"""The knobs of attention on a CPU."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class AttentionConfig(Config):
    registers: int = knob(1, 2, 3, 4)  # of queries, across the register tile
    broadcasts: int = knob(4, 6, 8, 12)  # keys, or columns of v, down it
    panels: int = knob(1, 2, 4, 8, 16)  # register tiles across a tile of queries
    tile_keys: int = knob(24, 48, 96, 192, 384)
