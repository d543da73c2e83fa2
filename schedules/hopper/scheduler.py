"""Which tiles of the output a persistent block computes, and in what order."""

from dataclasses import dataclass
from typing import Any

from tvm.script import tirx as T


@dataclass(frozen=True)
class TileScheduler:
    """Clusters take every `workers`-th cluster tile, walking `group` rows column by column.

    A block's rank in its cluster is `rank_m + cluster_m * rank_n`.
    """

    m: Any
    n: Any
    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int
    group: int
    slots: int  # clusters that the device holds at once

    @property
    def rows(self) -> Any:
        return T.truncdiv(self.m - 1, self.tile_m * self.cluster_m) + 1

    @property
    def columns(self) -> Any:
        return T.truncdiv(self.n - 1, self.tile_n * self.cluster_n) + 1

    @property
    def tiles(self) -> Any:
        return self.rows * self.columns

    @property
    def workers(self) -> Any:
        """Clusters in the grid."""
        return T.min(self.tiles, self.slots)

    def origin(self, tile: Any, rank: Any) -> tuple[Any, Any]:
        """The first row and column of a block's part of a cluster tile."""
        band = self.group * self.columns
        first, index = T.truncdiv(tile, band) * self.group, T.truncmod(tile, band)
        height = T.min(self.rows - first, self.group)
        row, column = first + T.truncmod(index, height), T.truncdiv(index, height)
        return (
            (row * self.cluster_m + rank % self.cluster_m) * self.tile_m,
            (column * self.cluster_n + rank // self.cluster_m) * self.tile_n,
        )

    def same_rows(self, rank: Any) -> Any:
        """The multicast mask of the blocks whose tiles have the same rows as this one's."""
        return sum(1 << j * self.cluster_m for j in range(self.cluster_n)) << rank % self.cluster_m

    def same_columns(self, rank: Any) -> Any:
        return ((1 << self.cluster_m) - 1) << rank // self.cluster_m * self.cluster_m
