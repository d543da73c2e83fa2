"""How a nearest-neighbour search is tiled, and what it keeps in scratch.

A template reserves scratch from these formulas on ints, and its kernel finds its way by the same
ones on TIR expressions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_CHUNK_SCORES = 1 << 23  # 32 MiB, which stay in the last cache of an H100 or of a server's CPU


@dataclass(frozen=True)
class Layout:
    """A tiling at some sizes. Places in scratch count fp32 words; the rows' factors come first."""

    query_tiles: Any
    vector_tiles: Any
    part_tiles: Any  # of vectors, in each part
    chunk_tiles: Any  # of queries, whose scores are stored at one time
    distances_at: Any  # each query's list for each part
    ids_at: Any
    scores_at: Any
    words: Any


@dataclass(frozen=True)
class Tiling:
    tile_queries: int = 8
    tile_vectors: int = 8
    tile_dim: int = 8
    parts: int = 1  # ranges of vectors that are searched apart, and whose lists are then merged
    stores_scores: bool = False  # a GEMM and then a selection, rather than both at once

    def at(self, queries: Any, vectors: Any, k: Any, most: Callable[..., Any] = max) -> Layout:
        query_tiles = (queries + (self.tile_queries - 1)) // self.tile_queries
        vector_tiles = (vectors + (self.tile_vectors - 1)) // self.tile_vectors
        row_of_tiles = vector_tiles * (self.tile_queries * self.tile_vectors)
        chunk_tiles = -most(-most(_CHUNK_SCORES // row_of_tiles, 1), -query_tiles)
        distances_at, lists = 2 * (queries + vectors), queries * self.parts * k
        scores_at = (distances_at + 2 * lists + 63) // 64 * 64
        return Layout(
            query_tiles, vector_tiles, (vector_tiles + (self.parts - 1)) // self.parts, chunk_tiles,
            distances_at, distances_at + lists, scores_at,
            scores_at + chunk_tiles * row_of_tiles if self.stores_scores else scores_at,
        )  # fmt: skip
