"""The knobs of latent attention (MLA) on Hopper, and what follows from them."""

from dataclasses import dataclass, replace

from tuner.schedules.cuda.sm90.attention.config import Heads, PagedConfig
from tuner.schedules.knobs import knob


def half_of(heads: Heads) -> Heads:
    """The heads as one consumer sees them."""
    return replace(heads, v_dim=heads.v_dim // 2)


@dataclass(frozen=True)
class MlaConfig(PagedConfig):
    consumers: int = knob(2)  # they have the same rows, and half of the columns each
    tile_keys: int = knob(16, 32, 64)
    stages: int = knob(2, 3, 4, 6, 8)  # each holds a tile of k, and with it that of v
    take_turns: bool = knob(False)

    @property
    def rows(self) -> int:
        return 64

    @property
    def handed_pairs(self) -> int:
        """The pairs of words that a thread passes on at each step: its P, and its two factors."""
        return self.tile_keys // 8 + 1

    def registers(self, heads: Heads) -> int:
        return super().registers(half_of(heads))

    def shared_bytes(self, heads: Heads, q_stages: int = 1) -> int:
        return super().shared_bytes(heads, q_stages) + self.handed_pairs * 128 * 8
