"""The knobs of the portable elementwise operators."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class ElementwiseConfig(Config):
    threads: int = knob(128, 256, 512)
    values: int = knob(1, 2, 4, 8)  # for each thread
