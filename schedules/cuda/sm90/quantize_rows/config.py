"""The knobs of row quantisation on Hopper."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob

VECTOR = 8  # values that a thread loads, and stores, at a time


@dataclass(frozen=True)
class QuantizeConfig(Config):
    threads_per_row: int = knob(*(2**power for power in range(1, 11)))  # or per group
    vectors: int = knob(1, 2, 3, 4, 6, 8)  # for each thread
    early_start: bool = knob(False, True)  # programmatic dependent launch

    @property
    def threads(self) -> int:
        return max(self.threads_per_row, 128)

    @property
    def span(self) -> int:
        return self.threads_per_row * self.vectors * VECTOR
