"""The knobs of the portable GEMMs."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob

FRAGMENT = 16  # every side of a wmma tile
ROW_PADDING = 16  # bytes after each row in shared memory, which spread rows over the banks


@dataclass(frozen=True)
class BlockTile(Config):
    """A thread block's tile of y, and how much of K it holds in shared memory at a time."""

    tile_m: int = knob(16, 32, 64, 128)
    tile_n: int = knob(16, 32, 64, 128)
    tile_k: int = knob(16, 32, 64, 128)

    @property
    def threads(self) -> int:
        raise NotImplementedError

    @property
    def shared_bytes(self) -> int:
        raise NotImplementedError

    @property
    def reuse(self) -> float:
        """Multiply-adds for each element that is read from shared memory."""
        raise NotImplementedError


@dataclass(frozen=True)
class WmmaConfig(BlockTile):
    warp_m: int = knob(16, 32, 64)  # a warp's part of the tile
    warp_n: int = knob(16, 32, 64)

    @property
    def threads(self) -> int:
        return 32 * (self.tile_m // self.warp_m) * (self.tile_n // self.warp_n)

    @property
    def shared_bytes(self) -> int:
        operands = (self.tile_m + self.tile_n) * (self.tile_k * 2 + ROW_PADDING)
        return operands + self.tile_m * (self.tile_n * 4 + ROW_PADDING)

    @property
    def reuse(self) -> float:
        return self.warp_m * self.warp_n / (self.warp_m + self.warp_n)


@dataclass(frozen=True)
class SimtConfig(BlockTile):
    thread_m: int = knob(1, 2, 4, 8)  # a thread's part of the tile
    thread_n: int = knob(1, 2, 4, 8)

    @property
    def threads(self) -> int:
        return (self.tile_m // self.thread_m) * (self.tile_n // self.thread_n)

    @property
    def shared_bytes(self) -> int:
        return self.tile_k * ((self.tile_m + self.tile_n) * 4 + 2 * ROW_PADDING)

    @property
    def reuse(self) -> float:
        return self.thread_m * self.thread_n / (self.thread_m + self.thread_n)
