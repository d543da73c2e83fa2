"""The weights that a product expands to x's type: low-bit ones, and those in ggml's formats."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.weights.ggml.formats import PANEL, Format
from tuner.ops.weights.lowbit.format import BLOCK_ROWS, LowBitFormat

if TYPE_CHECKING:
    from torch import Generator, Tensor

Expanded = LowBitFormat | Format


def rows_in(dimensions: int) -> int:
    """The rows of w in each slice of its tensor, whose dimensions tell floats from either kind."""
    return {3: BLOCK_ROWS, 4: PANEL}.get(dimensions, 1)


def decoded(packed: Tensor, n: int, k: int, format: Expanded, dtype: str) -> Tensor:
    """The matrix that multiplies an x of this type."""
    from tuner.ops.weights.ggml import blocks
    from tuner.ops.weights.lowbit import packing

    if isinstance(format, LowBitFormat):
        return packing.decoded(packed, n, k, format)
    dense = packed.new_empty((n, k), dtype=DTYPES[dtype].torch)
    for rows, values in blocks.decoded(format, packed, n if k else 0, k):
        dense[rows] = values
    return dense


def draw(packed: Tensor, floats: Tensor, format: Expanded, generator: Generator) -> None:
    """Fill a weight for a trial, with values of about the size of `floats`."""
    from tuner.ops.weights.ggml import blocks
    from tuner.ops.weights.lowbit.fitting import sample

    if isinstance(format, LowBitFormat):
        packed.copy_(sample(floats, format, generator))
    else:
        blocks.draw(format, packed, len(floats), floats.shape[1], generator)
