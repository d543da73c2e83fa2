"""The knobs of the dot product on Hopper."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class DotConfig(Config):
    blocks: int = knob(1, 8, 32, 128, 256, 512, 1024)  # more than one needs a second launch
    threads: int = knob(128, 256, 512, 1024)
    vectors: int = knob(1, 2, 4)  # of each operand, that a thread has in flight
    early_start: bool = knob(False, True)  # programmatic dependent launch
