"""The layouts in memory that TMA and wgmma require. Spaces and kernels both read these."""

from dataclasses import dataclass

from tuner.ops.core.dtypes import DTYPES

ROW_BYTES = 128  # in each row of a stage that wgmma reads: the width of the widest swizzle
TMA_ALIGNMENT = 16  # bytes, for a matrix's address and for its row stride


def lanes(dtype: str) -> int:
    """The values in 16 bytes: a thread's widest load, and the unit of TMA's rows and strides."""
    return 16 // DTYPES[dtype].itemsize


@dataclass(frozen=True)
class Box:
    """The box of one TMA store in the epilogue."""

    first: int  # the first column of accumulators in it
    columns: int  # of accumulators
    rows: int  # of the result
    width: int  # bytes in each row

    @property
    def nbytes(self) -> int:
        return self.rows * self.width
