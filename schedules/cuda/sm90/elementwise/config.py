"""The knobs of the elementwise operators on Hopper."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class ElementwiseConfig(Config):
    threads: int = knob(64, 128, 256, 512)
    vectors: int = knob(1, 2, 4)  # of each operand, that a thread has in flight
    early_start: bool = knob(False, True)  # programmatic dependent launch
