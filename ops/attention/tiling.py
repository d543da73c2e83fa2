"""How the declared attention is tiled. The formulas take ints or TIR expressions."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tiling:
    """A row is a query of one head. A task is a tile of the rows that share a head of k and v."""

    panels: int = 1  # in a tile of rows
    width: int = 4  # rows in a panel
    tile_keys: int = 4
    tile_dim: int = 1  # the head size is padded to a multiple of this
    workers: int = 1  # that take the tasks round-robin
    full_row: bool = False  # all of a task's scores are stored, and then softmax is taken once
    scope: str = "global"  # the memory that holds a task's tiles

    @property
    def tile_rows(self) -> int:
        return self.panels * self.width

    def row_tiles(self, heads: Any, kv_heads: Any, queries: Any) -> Any:
        return (heads // kv_heads * queries + (self.tile_rows - 1)) // self.tile_rows

    def key_tiles(self, keys: Any) -> Any:
        return (keys + (self.tile_keys - 1)) // self.tile_keys
