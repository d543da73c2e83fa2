"""The knobs of gating on Hopper."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class GatingConfig(Config):
    threads_per_token: int = knob(*(2**power for power in range(1, 11)))
    values: int = knob(1, 2, 3, 4, 6, 8, 12, 16, 32)  # logits for each thread
    # k rounds that each take the largest, or each expert counting those that beat it.
    selection: str = knob("rounds", "counting")
    early_start: bool = knob(False, True)  # programmatic dependent launch

    @property
    def threads(self) -> int:
        return max(self.threads_per_token, 128)

    @property
    def span(self) -> int:
        return self.threads_per_token * self.values
