"""The knobs of the CPU GEMM for every type."""

from dataclasses import dataclass

from tuner.schedules.device import Device, vector_lanes
from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class GemmConfig(Config):
    """Vectors run along one side of y. That side's operand is transposed while it is packed."""

    vector_axis: str = knob("m", "n")
    rows: int = knob(1, 2, 4, 6, 8, 12)  # of the register tile: one broadcast value each
    vectors: int = knob(1, 2, 3, 4)  # in each of its rows
    row_tiles: int = knob(1, 4, 8, 16, 32, 64)  # register tiles in a task's block
    vector_tiles: int = knob(1, 2, 4, 8)
    tile_k: int = knob(32, 128, 256, 512)

    def block(self, device: Device) -> tuple[int, int]:
        """The size of a task's block of y: across the vectors, and along them."""
        return self.rows * self.row_tiles, self.vectors * vector_lanes(device) * self.vector_tiles

    def tile(self, device: Device) -> tuple[int, int]:
        """The same block as (tile_m, tile_n)."""
        across, along = self.block(device)
        return (across, along) if self.vector_axis == "n" else (along, across)

    def working_bytes(self, device: Device) -> int:
        """Count both packed operands and the accumulators."""
        across, along = self.block(device)
        return 4 * ((across + along) * self.tile_k + across * along)
