"""One product of rows that come in groups, each with a weight of its own."""

from dataclasses import dataclass

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.moe.declaration import scale_place
from tuner.ops.moe.options import ExpertsSpec
from tuner.schedules.cuda.ptx import wgmma
from tuner.schedules.cuda.ptx.memory import View
from tuner.schedules.cuda.sm90.experts.routing import load_word


@dataclass(frozen=True)
class Product:
    """`y = x @ w.T * scales + bias`. If it `activates`, a column of y takes `parts` of those."""

    spec: ExpertsSpec
    x: Buffer | View
    x_scale: View | None
    w: Buffer
    w_scale: Buffer | None
    bias: Buffer | None
    y: Buffer | View
    ends: View  # of the groups
    parts: int = 1
    activates: bool = False
    # Whether an earlier launch of ours has made the ends. If not, they may be in any order, are
    # not ready before the previous kernel finishes, and the rows that follow them become zeros.
    is_sorted: bool = True
    tokens: View | None = None  # each row's row of x, if those are gathered

    @property
    def rows(self) -> Expr:
        return self.y.shape[0]

    @property
    def has_early_ends(self) -> bool:
        """Whether they were made before the previous kernel, which spreads or quantises x."""
        return self.is_sorted and (not self.tokens or self.spec.scaled)

    @property
    def groups(self) -> Expr:
        return self.ends.shape[0]

    @property
    def columns(self) -> Expr:
        return self.y.shape[1]

    @property
    def interleaved(self) -> bool:
        return self.parts == 2 and self.spec.interleaved

    def x_row(self, row: Expr) -> Expr:
        """The row of x for a row of y. For one that no group has, it is any that exists."""
        row = T.min(row, self.rows - 1)
        if not self.tokens:
            return row
        count: Expr = self.x.shape[0]
        return T.max(T.min(load_word(self.tokens, row, 0), count - 1), 0)

    def w_row(self, column: Expr, mma_tile: int) -> Expr:
        """The first row of an MMA tile, in a tile of y that starts at this column."""
        if self.parts == 1 or self.interleaved:
            return self.parts * column + mma_tile * wgmma.ROWS
        return mma_tile % 2 * self.columns + column + mma_tile // 2 * wgmma.ROWS

    def nearest(self, group: Expr, row: Expr) -> tuple[Expr, Expr]:
        """A row of a weight that exists. The results of any other are zero, or are never stored."""
        return T.min(group, self.groups - 1), T.min(row, self.parts * self.columns - 1)

    def w_scale_at(self, group: Expr, row: Expr, column: Expr) -> Expr:
        assert self.w_scale is not None
        return self.w_scale.ptr_to([*scale_place(*self.nearest(group, row), column, self.spec)])
