"""Tile schedulers say which tiles of an m x n result a persistent block computes, and when."""

from collections.abc import Callable

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.ptx.tma import Multicast


@T.meta_class
class TileScheduler:
    """A static persistent scheduler: `workers` clusters take the `tiles` round-robin.

    The raster swizzle goes down `swizzle` rows of clusters before it moves to the next column, so
    that tiles in flight together share their operands in L2. A block's rank in its cluster is
    `rank_m + cluster_m * rank_n`. The device holds `slots` clusters at once.
    """

    def __init__(
        self, shape: tuple[Expr, Expr], tile: tuple[int, int], cluster: tuple[int, int],
        swizzle: int, slots: int,
    ) -> None:  # fmt: skip
        (self.tile_m, self.tile_n), (self.cluster_m, self.cluster_n) = tile, cluster
        self.swizzle, self.slots = swizzle, slots
        self.rows = T.truncdiv(shape[0] - 1, self.tile_m * self.cluster_m) + 1
        self.columns = T.truncdiv(shape[1] - 1, self.tile_n * self.cluster_n) + 1
        self.tiles = self.rows * self.columns
        self.workers = T.min(self.tiles, slots)

    def row_multicast(self, rank: Expr) -> Multicast:
        """The multicast among the cluster's blocks whose tiles have the same rows as this one's."""
        down, across = self.cluster_m, self.cluster_n
        mask = sum(1 << j * down for j in range(across)) << rank % down
        return Multicast(across, rank // down, mask) if across > 1 else Multicast()

    def column_multicast(self, rank: Expr) -> Multicast:
        """The multicast among the cluster's blocks whose tiles have the same columns."""
        down = self.cluster_m
        mask = ((1 << down) - 1) << rank // down * down
        return Multicast(down, rank % down, mask) if down > 1 else Multicast()


@T.meta_class
class WorkTile:
    """The `row` and `column` at which a block's tile starts. It only ever moves to later tiles."""

    def __init__(self, grid: TileScheduler, rank: Expr) -> None:
        self.grid, self.rank = grid, rank
        self.band, self.row, self.column = (T.local_scalar("int32") for _ in range(3))
        self._start()

    @T.inline
    def _start(self) -> None:
        self.band = 0  # a band is `swizzle` rows of clusters

    def seek(self, tile: Expr) -> None:
        self._place(tile, self.grid.rows)

    @T.inline
    def _place(self, tile: Expr, rows: Expr) -> None:
        """Find a tile's place with few divisions, during which the tensor cores would idle."""
        grid, swizzle = T.meta_var((self.grid, self.grid.swizzle))
        while tile - self.band * swizzle * grid.columns >= swizzle * grid.columns:
            self.band = self.band + 1
        index: T.int32 = tile - self.band * swizzle * grid.columns
        height: T.int32 = T.min(rows - self.band * swizzle, swizzle)
        across: T.int32 = index // swizzle
        if height < swizzle:
            across = T.truncdiv(index, height)
        down: T.int32 = self.band * swizzle + index - across * height
        if self.band % 2 == 1:  # go backwards, from the columns that are still in L2
            across = grid.columns - 1 - across
        self.row = (down * grid.cluster_m + self.rank % grid.cluster_m) * grid.tile_m
        self.column = (across * grid.cluster_n + self.rank // grid.cluster_m) * grid.tile_n


@T.meta_class
class GroupedWorkTile(WorkTile):
    """A work tile for rows in `groups`, each tiled apart. `end_of(group)` is read on the device.

    The host cannot count the tiles, so it launches `slots` clusters, and each goes on for as long
    as it has `found` one. A tile's rows from `end` on belong to later groups, and are not stored.
    """

    def __init__(
        self, grid: TileScheduler, rank: Expr, groups: Expr, end_of: Callable[[Expr], Expr]
    ) -> None:
        self.groups, self.end_of = groups, end_of
        self.tiles_before, self.group = (T.local_scalar("int32") for _ in range(2))
        self.start, self.end = (T.local_scalar("int32") for _ in range(2))
        super().__init__(grid, rank)

    def found(self) -> Expr:
        return self.group < self.groups

    def _rows(self) -> Expr:
        """Count the rows of clusters in the current group, which may be empty."""
        span = self.grid.tile_m * self.grid.cluster_m
        return T.truncdiv(self.end - self.start + span - 1, span)

    @T.inline
    def _enter(self, group: Expr, start: Expr) -> None:
        self.band = 0
        self.group = group
        self.start = start
        self.end = self.end_of(T.min(self.group, self.groups - 1))

    @T.inline
    def _start(self) -> None:
        self.tiles_before = 0
        self._enter(0, 0)

    @T.inline
    def seek(self, tile: Expr) -> None:
        while T.And(self.found(), tile - self.tiles_before >= self._rows() * self.grid.columns):
            self.tiles_before = self.tiles_before + self._rows() * self.grid.columns
            self._enter(self.group + 1, self.end)
        if self.found():
            self._place(tile - self.tiles_before, self._rows())
            self.row = self.row + self.start
