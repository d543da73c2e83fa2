"""The knobs of cosine top-k on a CPU."""

from dataclasses import dataclass

from tuner.schedules.device import Device, vector_registers
from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class CosineConfig(Config):
    registers: int = knob(1, 2, 3)  # of queries, across the register tile
    panels: int = knob(1, 2, 4, 8)  # register tiles across a tile of queries
    tile_vectors: int = knob(48, 192, 384)
    tile_dim: int = knob(16, 64, 128)
    parts: int = knob(1, 2, 4, 8, 16, 32, 64, 128)

    def rows(self, device: Device) -> int:
        """The register tile's height: as much as leaves room for the queries and a broadcast."""
        fitting = (vector_registers(device) - 1) // self.registers - 1
        return next(rows for rows in (12, 8, 6, 4) if rows <= fitting)
