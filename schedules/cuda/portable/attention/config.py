"""The knobs of portable attention."""

from dataclasses import dataclass

from tuner.ops.attention.variant import Variant
from tuner.schedules.knobs import Config, knob

THREAD_ACCUMULATORS = 4  # of a thread, which share a load of the queries or of the weights


@dataclass(frozen=True)
class AttentionConfig(Config):
    tile_rows: int = knob(4, 8, 16, 32, 64)
    tile_keys: int = knob(4, 16, 32, 64)
    blocks_per_sm: int = knob(1, 4)

    @property
    def threads(self) -> int:
        return min(max(self.tile_rows * self.tile_keys // THREAD_ACCUMULATORS, 64), 512)

    def shared_bytes(self, variant: Variant) -> int:
        """Count q and the output, k and v, the scores and the weights, and each row's state."""
        rows, keys = self.tile_rows, self.tile_keys
        widths = variant.cache.dim + variant.cache.v_dim + 2 * THREAD_ACCUMULATORS
        modified = rows * (keys + 2) * variant.changes_scores
        return 4 * (widths * (rows + keys) + 2 * rows * keys + 6 * rows + modified) + 256
