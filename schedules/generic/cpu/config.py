"""The knobs of a declared operator's loops on a CPU."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob

CHUNK = 2048  # elements of a map's row in one task


@dataclass(frozen=True)
class LoopsConfig(Config):
    vectors: int = knob(1, 2, 4)  # worked on together, so that their long chains overlap
    parallel: bool = knob(False, True)
    splits: int = knob(1, 8, 64)  # parts of each long reduction
