"""How a GEMM is cut into tasks and register tiles. Sizes may be numbers or TIR."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Side:
    """One side of y. Its tiles are dealt evenly to the fewest tasks that can hold them."""

    tile: int
    most_tiles: int  # of a task

    def tiles(self, size: Any) -> Any:
        return (size + self.tile - 1) // self.tile

    def tasks(self, size: Any) -> Any:
        return (self.tiles(size) + self.most_tiles - 1) // self.most_tiles

    def share(self, size: Any, task: Any) -> tuple[Any, Any]:
        """A task's first row, and the number of its tiles."""
        first, end = ((task + at) * self.tiles(size) // self.tasks(size) for at in (0, 1))
        return first * self.tile, end - first


@dataclass(frozen=True)
class Blocking:
    """A tile broadcasts words of one operand against vectors from a panel of the other."""

    along_n: bool  # whether the panels are of w
    across: Side  # of the broadcast operand's rows
    along: Side  # of the panels' rows
    lanes: int
    tile_k: int  # words
