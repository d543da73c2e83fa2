"""Exchanges of registers between the lanes of a warp, all of which must take part."""

from collections.abc import Callable

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

ALL_LANES = 2**32 - 1
Combine = Callable[[Expr, Expr], Expr]


def _shuffle(mode: str, into: Expr, value: Expr, lane: Expr, clamp: int) -> None:
    operands = T.cast(lane, "uint32"), T.uint32(clamp), T.uint32(ALL_LANES)
    T.evaluate(getattr(T.ptx.shfl_sync, mode).b32(into, value, *operands))


def from_lane(into: Expr, value: Expr, lane: Expr) -> None:
    _shuffle("idx", into, value, lane, 31)


def from_below(into: Expr, value: Expr) -> None:
    """Take the value of the lane before. The first lane keeps its own."""
    _shuffle("up", into, value, 1, 0)


def butterfly(into: Expr, value: Expr, distance: Expr) -> None:
    """Swap values with the lane whose number differs in the bits of `distance`."""
    _shuffle("bfly", into, value, distance, 31)


def transpose(into: Expr, pair: Expr) -> None:
    """Transpose 8 x 8 halves, of which lane l has row l // 4 and two columns from l % 4 * 2."""
    T.evaluate(T.ptx["movmatrix.sync.aligned.m8n8.trans.b16"](into, pair))


def ballot(into: Expr, condition: Expr) -> None:
    """Set a bit for each lane whose condition holds."""
    T.evaluate(T.ptx.vote_sync.ballot.b32(into, condition, T.uint32(ALL_LANES)))


@T.inline
def warp_reduce(totals: Buffer, lanes: int, combine: Combine) -> None:
    """All-reduce `totals` within each group of `lanes` lanes. Every lane gets the same bits."""
    other = T.alloc_local((1,), totals.dtype)
    for step in T.unroll(lanes.bit_length() - 1):
        for i in T.unroll(totals.shape[0]):
            butterfly(other[0], totals[i], 1 << step)
            totals[i] = combine(totals[i], other[0])
