"""What a CPU supplies to the panel GEMM: a vector instruction, or a unit for whole tiles."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class RowOfTiles:
    """The work of a row of tiles in one block of K. `r` counts that block's words."""

    columns: Any  # tiles
    depth: Any  # words
    goes_on: Any  # whether an earlier block has left sums
    word: Callable[[Any, Any], Any]  # of the operand that is not in panels, by its row and r
    panel_word: Callable[[Any, Any, Any, Any], Any]  # by the tile, its vector, r and the lane
    panel_stride: int  # words from one r to the next
    acc: Any  # by the place, the tile, its row, its vector and the lane
    places: tuple[Any, Any]  # where the sums are loaded from, and saved to
    fetch: Callable[[Any, Any], None] | None  # a tile's share of the prefetches, for a line from r


class MatrixUnit(Protocol):
    def configured(self) -> AbstractContextManager[None]:
        """Set the unit up for a task."""

    def multiply(self, row: RowOfTiles) -> None: ...


@dataclass(frozen=True)
class Machine:
    # An accumulator plus the products of a broadcast word and a panel's. It reads the first's int8
    # as unsigned, so they come with 128 added.
    multiply_add: Callable[[Any, Any, Any], Any]
    prefetch: Callable[[Any, int], None] | None  # of an element, into a level of the cache
    matrix_unit: MatrixUnit | None = None  # in place of `multiply_add`
