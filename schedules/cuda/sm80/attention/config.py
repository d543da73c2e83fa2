"""The knobs of attention for sm_80 and later."""

from dataclasses import dataclass

from tuner.schedules.common.tiling import ceil_div
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.sm90.attention.config import AttentionConfig, Heads
from tuner.schedules.knobs import knob


@dataclass(frozen=True)
class FlashConfig(AttentionConfig):
    """A tile has 64 rows for each of its `consumers`, however many warps share them."""

    consumers: int = knob(1, 2, 4)
    tile_keys: int = knob(32, 64, 128)
    stages: int = knob(2, 4, 6)
    take_turns: bool = knob(False)
    evict_kv: bool = knob(False)
    row_tiles: int = knob(1, 2)  # of 16 rows in a warp; two share each read of k and v

    @property
    def threads(self) -> int:
        return 2 * self.rows // self.row_tiles

    def registers(self, heads: Heads) -> int:
        """Estimate a thread's registers: the output, a tile's scores, and the rest."""
        own = ceil_div(heads.v_dim, 16) * 8 + self.tile_keys // 2 + 12
        return self.row_tiles * own + 36 + 16 * heads.changes_scores

    def keeps_q(self, heads: Heads) -> bool:
        """Whether q is read from shared memory only once, since registers have room for it."""
        return self.registers(heads) + self.row_tiles * ceil_div(heads.dim, 16) * 4 <= 224

    def shared_bytes(self, heads: Heads, q_stages: int = 1) -> int:
        pair = (heads.strips + heads.v_strips) * self.tile_keys * ROW_BYTES
        return heads.tile_bytes(self.rows) + self.stages // 2 * pair

    def may_idle(self, is_ragged: bool) -> bool:
        return False


@dataclass(frozen=True)
class PagedFlashConfig(FlashConfig):
    splits: int = knob(1, 2, 4, 16)  # as in Hopper's paged kernel
    section: int = knob(1)
    waves: int = knob(1, 2, 4, 8)
