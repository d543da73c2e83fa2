"""The knobs of the norms and softmax on Hopper."""

from dataclasses import dataclass

from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class RowsConfig(Config):
    threads_per_row: int = knob(*(2**power for power in range(2, 11)))  # in each block
    vectors: int = knob(1, 2, 3, 4, 6, 8)  # of 16 bytes, for each thread
    cluster: int = knob(1, 2, 4, 8)  # blocks that share a row
    early_start: bool = knob(False, True)  # programmatic dependent launch

    @property
    def threads(self) -> int:
        return max(self.threads_per_row, 128)

    def values(self, dtype: str) -> int:
        """Count the values that each thread holds."""
        return self.vectors * 16 // DTYPES[dtype].itemsize

    def span(self, dtype: str) -> int:
        return self.threads_per_row * self.cluster * self.values(dtype)
