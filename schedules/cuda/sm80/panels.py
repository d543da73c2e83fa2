"""A tile in shared memory, as `cp.async` writes it and `ldmatrix` reads it.

Addresses in shared memory are 32-bit numbers. `stage` is always that of a stage's first byte.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import mma

CHUNK = 16  # bytes of one copy, and of a row of one of ldmatrix's matrices
CHUNKS = ROW_BYTES // CHUNK


def at_byte(stage: Expr, byte: Expr) -> Expr:
    return stage + T.cast(byte, "uint32")


def swizzled(row: Expr, chunk: Expr) -> Expr:
    """A chunk's byte in a panel. XORing its place with its row's avoids bank conflicts."""
    return T.cast(row * ROW_BYTES + (chunk ^ row % 8) * CHUNK, "uint32")


@dataclass(frozen=True)
class Panels:
    """Each has 128 bytes of every row.

    `own` is a thread's `swizzled` byte, and `top` is a multiple of 8 that is added to its row.
    """

    first_byte: int
    rows: int
    count: int

    @property
    def end(self) -> int:
        return self.first_byte + self.count * self.rows * ROW_BYTES

    def place(self, stage: Expr, panel: int, top: Expr, own: Expr) -> Expr:
        return at_byte(stage + own, self.first_byte + (panel * self.rows + top) * ROW_BYTES)

    def read(
        self, into: Sequence[Expr], stage: Expr, top: Expr, own: Expr, first: int,
        transposed: bool = False,
    ) -> None:  # fmt: skip
        """Load matrices, `first` chunks further on. That shares no bit with a lane's own chunk."""
        moved = own ^ T.uint32(first % CHUNKS * CHUNK)
        mma.load_matrices(into, self.place(stage, first // CHUNKS, top, moved), transposed)
