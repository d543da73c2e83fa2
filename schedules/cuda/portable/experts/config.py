"""The knobs of portable grouped products and experts."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class ExpertsConfig(Config):
    threads: int = knob(64, 128, 256)
    loads: int = knob(4, 8, 16)  # of a weight, that each thread has in flight
