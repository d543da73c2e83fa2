"""The knobs of the GEMM for sm_80 and later."""

from dataclasses import dataclass

from tuner.schedules.cuda.sm90.gemm.base import MainloopTraits
from tuner.schedules.knobs import Config, knob

ROW_PADDING = 4  # accumulators after each row of the tile of y, against bank conflicts


@dataclass(frozen=True)
class MultistageConfig(Config):
    tile_m: int = knob(8, 16, 32, 64, 128, 256)
    tile_n: int = knob(64, 128, 256)
    warps_m: int = knob(1, 2, 4)
    warps_n: int = knob(2, 4, 8)
    stages: int = knob(2, 3, 4, 6)
    split_k: int = knob(1, 2, 3, 4, 8, 16)  # above 1, a second launch adds up the parts
    early_start: bool = knob(False, True)  # programmatic dependent launch

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def x_tiles(self) -> int:
        """A warp's tiles of 8 rows of x."""
        return self.tile_m // self.warps_m // 8

    @property
    def w_tiles(self) -> int:
        """A warp's tiles of 16 rows of w."""
        return self.tile_n // self.warps_n // 16

    def x_parts(self, traits: MainloopTraits) -> int:
        """mma.sp takes twice as much of x, so a warp with many tiles reads half of them at once."""
        return 2 if traits.sparse and self.x_tiles >= 4 else 1

    def registers(self, traits: MainloopTraits) -> int:
        """Estimate a thread's: accumulators, two sets of fragments, and the copies' addresses."""
        acc = 4 * self.x_tiles * self.w_tiles * (1 + traits.promotes)
        of_w = 8 + 2 * traits.sparse + 8 * traits.expands + 8 * traits.ggml + traits.blocked
        of_x = 4 * (1 + traits.sparse) // self.x_parts(traits) + 2 * traits.blocked
        rows = self.tile_m + self.tile_n * (not traits.sparse and not traits.expands)
        return acc + of_w * self.w_tiles + of_x * self.x_tiles + 8 * rows // self.threads + 32

    def shared_bytes(self, traits: MainloopTraits) -> int:
        """The tile of y takes the stages' place."""
        result = 4 * self.tile_m * (self.tile_n + ROW_PADDING)
        return max(self.stages * traits.stage_bytes(self.tile_m, self.tile_n), result)
