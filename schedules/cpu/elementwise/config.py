"""The knobs of the elementwise operators on a CPU."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class ElementwiseConfig(Config):
    vectors: int = knob(1, 2, 4, 8)  # worked on together, so that their long chains overlap
    parallel: bool = knob(False, True)
