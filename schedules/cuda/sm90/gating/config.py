"""The knobs of gating on Hopper."""

from dataclasses import dataclass

from tuner.ops import Workload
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

    def group_threads(self, groups: int) -> int:
        """A token's threads are shared evenly between its groups, rounded up to a power of two."""
        return self.threads_per_token >> (groups - 1).bit_length()

    def has_unique_keys(self, workload: Workload) -> bool:
        """Whether a key is a 16-bit logit's, which leaves ten bits to break ties with."""
        return workload.dtype != "fp32" and "bias" not in workload.options and self.span <= 1024
