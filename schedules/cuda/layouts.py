"""The layouts in memory that TMA and wgmma require. Spaces and kernels both read these."""

from __future__ import annotations

from dataclasses import dataclass

ROW_BYTES = 128  # of a row of a stage, as wgmma reads it: the width of the widest swizzle
TMA_ALIGNMENT = 16  # bytes, for a matrix's address and for its row stride


@dataclass(frozen=True)
class Box:
    """One store of the epilogue."""

    first: int  # the first column of accumulators in it
    columns: int  # of accumulators
    rows: int  # of the result
    width: int  # bytes in each

    @property
    def nbytes(self) -> int:
        return self.rows * self.width
