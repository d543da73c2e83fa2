"""The knobs of the quantised GEMV on tensor cores."""

from dataclasses import dataclass

from tuner.ops.weights.ggml.formats import Format
from tuner.schedules.knobs import Config, knob

TILE_K = 256  # columns of a stage


@dataclass(frozen=True)
class QuantConfig(Config):
    tile_m: int = knob(1, 2, 4, 8, 16)
    tile_n: int = knob(32, 64)  # rows of w for one block
    warps: int = knob(2, 4, 8, 16)  # they split K, each with a pipeline of its own
    stages: int = knob(1, 2, 3, 4)
    evict_w: bool = knob(False, True)  # w is the first to leave L2
    early_start: bool = knob(False, True)  # programmatic dependent launch

    def stage_bytes(self, format: Format) -> int:
        return self.tile_n * TILE_K // format.step * format.words * 4

    def shared_bytes(self, format: Format) -> int:
        pipeline = self.stages * (self.stage_bytes(format) + 8)
        return self.warps * (pipeline + self.tile_m * (self.tile_n + 4) * 4) + 32

    @property
    def least_blocks(self) -> int:
        """The blocks that an SM's registers must hold. The smallest tile needs only 80 a lane."""
        return max(24 // self.warps, 1) if (self.tile_m, self.tile_n) == (1, 32) else 1

    @property
    def registers(self) -> int:
        """Estimate the most registers that ptxas gives a thread."""
        return 80 if self.least_blocks > 1 else 76 + self.tile_n + self.tile_m
