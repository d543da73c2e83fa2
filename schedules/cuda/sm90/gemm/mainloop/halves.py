"""A tile of a w that is in two parts, which TMA cannot interleave: each part fills one half.

Within each eight rows of a half, rows 0 to 3 alternate with rows 4 to 7. A lane of wgmma then
has the same pairs of accumulators as if the parts were interleaved, only in other registers.
"""

from tvm.ir import Expr
from tvm.tirx import Buffer

from tuner.schedules.cuda.ptx import tma
from tuner.schedules.cuda.ptx.memory import View


def encode(descriptor: Expr, part: Buffer, rows: int, columns: int, tf32: bool) -> None:
    """On the host: describe a part, which must have a multiple of eight rows."""
    (count, k), pitch = part.shape, part.strides[0].astype("int64")
    view = View(part.data, (count // 8, 4, 2, k), part.dtype, (8 * pitch, pitch, 4 * pitch, 1))
    tma.encode(descriptor, view, (rows // 8, 4, 2, columns), tf32=tf32)


def coordinates(row: Expr, column: Expr) -> tuple[Expr, ...]:
    return row // 8, 0, 0, column


def interleaved_row(row: Expr, tile_rows: int) -> Expr:
    """The row of w's tile that lies in this row of a stage."""
    half = tile_rows // 2
    return 2 * (row % half // 8 * 8 + row % 2 * 4 + row % 8 // 2) + row // half


def register_of(index: Expr, registers: int) -> Expr:
    """The register that has the accumulator which interleaved parts would put at `index`."""
    return index // 8 * 4 + index % 2 * (registers // 2) + index // 2 % 2 * 2 + index // 4 % 2
