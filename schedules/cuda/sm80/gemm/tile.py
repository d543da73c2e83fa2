"""A block's tile of a product: where its operands lie, and which tiles run together."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.gemm.options import GemmSpec
from tuner.schedules.cuda.ptx.arithmetic import in_registers
from tuner.schedules.cuda.sm80.gemm.config import MultistageConfig
from tuner.schedules.device import Device

_GROUP = 8  # rows of tiles that run together, so that they share w in L2


@dataclass(frozen=True)
class Tile:
    """The starts give the address for a row of the tile, or for the nearest row that exists."""

    spec: GemmSpec
    config: MultistageConfig
    device: Device
    thread: Expr
    x_start: Callable[[Expr], Expr]
    w_start: Callable[[Expr], Expr]  # in a packed w, that of the block or panel at this row
    row_bytes: Expr  # of x, and of a dense w
    # The addresses of block scales, for a row of the tile and a k-tile.
    x_scale: Callable[[Expr, Expr], Expr]
    w_scale: Callable[[Expr, Expr], Expr]
    w_pitch: Expr | None = None  # if w is stored transposed, the bytes from one k to the next
    w_steps: Expr = 0  # of each of ggml's panels

    @property
    def lane(self) -> Expr:
        return self.thread % 32

    @property
    def x_top(self) -> Expr:
        """The warp's first row of the tile's x."""
        return self.thread // 32 // self.config.warps_n * self.config.x_tiles * 8

    @property
    def w_top(self) -> Expr:
        return self.thread // 32 % self.config.warps_n * self.config.w_tiles * 16


def tile_at(index: Expr, rows: Expr, columns: Expr) -> tuple[Expr, Expr]:
    """A block's row and column among the tiles."""
    (top,) = in_registers([T.truncdiv(index, _GROUP * columns) * _GROUP], "int32")
    height, within = in_registers([T.min(rows - top, _GROUP), index - top * columns], "int32")
    return top + T.truncmod(within, height), T.truncdiv(within, height)
