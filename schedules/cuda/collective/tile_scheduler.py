"""Which tiles of the output a persistent block computes, and in what order."""

from dataclasses import dataclass
from typing import Any

from tvm.script import tirx as T

from tuner.schedules.cuda.ptx.tma import Multicast
from tuner.schedules.cuda.sm90.gemm.persistent.config import HopperGemmConfig


@dataclass(frozen=True)
class TileScheduler:
    """Clusters take every `workers`-th cluster tile, walking `group` rows column by column.

    A block's rank in its cluster is `rank_m + cluster_m * rank_n`.
    """

    m: Any
    n: Any
    config: HopperGemmConfig
    slots: int  # clusters that the device holds at once

    @property
    def rows(self) -> Any:
        return T.truncdiv(self.m - 1, self.config.tile_m * self.config.cluster_m) + 1

    @property
    def columns(self) -> Any:
        return T.truncdiv(self.n - 1, self.config.tile_n * self.config.cluster_n) + 1

    @property
    def tiles(self) -> Any:
        return self.rows * self.columns

    @property
    def workers(self) -> Any:
        """Clusters in the grid."""
        return T.min(self.tiles, self.slots)

    def x_multicast(self, rank: Any) -> Multicast:
        """Between the blocks whose tiles have the same rows as this one's."""
        down, across = self.config.cluster_m, self.config.cluster_n
        mask = sum(1 << j * down for j in range(across)) << rank % down
        return Multicast(across, rank // down, mask) if across > 1 else Multicast()

    def w_multicast(self, rank: Any) -> Multicast:
        down = self.config.cluster_m
        mask = ((1 << down) - 1) << rank // down * down
        return Multicast(down, rank % down, mask) if down > 1 else Multicast()


@T.meta_class
class WorkTile:
    """A thread's way through its block's tiles. It avoids divisions, in which tensor cores idle."""

    def __init__(self, grid: TileScheduler, rank: Any) -> None:
        self.grid, self.rank = grid, rank
        self.band, self.row, self.column = (T.local_scalar("int32") for _ in range(3))
        self._start()

    @T.inline
    def _start(self) -> None:
        self.band = 0

    @T.inline
    def seek(self, tile: Any) -> None:
        """Set `row` and `column` to the first of the block's part of this tile, or a later one."""
        grid, config = T.meta_var((self.grid, self.grid.config))
        while tile - self.band * config.group * grid.columns >= config.group * grid.columns:
            self.band = self.band + 1
        index: T.int32 = tile - self.band * config.group * grid.columns
        height: T.int32 = T.min(grid.rows - self.band * config.group, config.group)
        across: T.int32 = index // config.group
        if height < config.group:
            across = T.truncdiv(index, height)
        down: T.int32 = self.band * config.group + index - across * height
        if self.band % 2 == 1:  # turn back, to the columns that are still in L2
            across = grid.columns - 1 - across
        self.row = (down * config.cluster_m + self.rank % config.cluster_m) * config.tile_m
        self.column = (across * config.cluster_n + self.rank // config.cluster_m) * config.tile_n
