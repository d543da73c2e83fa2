"""The knobs of cosine top-k on Hopper."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class CosineConfig(Config):
    tile_queries: int = knob(8, 16, 32, 64)
    warp_vectors: int = knob(16, 32)  # that a warp multiplies by all of the tile's queries
    warps: int = knob(4, 8, 16)
    loads: int = knob(1, 2, 4)  # steps in flight
    parts: int = knob(*(2**power for power in range(10)))
    slots: int = knob(1, 2, 4)  # entries of a top-k list in each lane
    early_start: bool = knob(False, True)  # programmatic dependent launch

    @property
    def tile_vectors(self) -> int:
        return self.warps * self.warp_vectors

    @property
    def registers(self) -> int:
        """Estimate a thread's registers: the accumulators, the loads in flight, and addresses."""
        acc = self.tile_queries * self.warp_vectors // 32
        return acc + self.loads * (self.tile_queries + self.warp_vectors) // 2 + 56

    @property
    def shared_bytes(self) -> int:
        """Of the streaming kernel: a tile of scores, and each query's list."""
        return 4 * self.tile_queries * (self.tile_vectors + 4 + 2 * 32 * self.slots)
