"""The knobs of portable cosine top-k."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class CosineConfig(Config):
    tile_queries: int = knob(16, 32, 64)
    parts: int = knob(1, 2, 4, 8, 16, 32, 64, 128, 256)
