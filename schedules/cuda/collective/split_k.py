"""Split-K: add up the parts of a sum that several warps, or a cluster's blocks, have made.

The parts lie in shared memory and are always added in one order, so every call gives the same bits.
"""

from collections.abc import Sequence

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.ptx import arithmetic, memory


def sum_across_warps(parts: Buffer, at: Sequence[Expr]) -> Expr:
    """The sum of `parts[warp, *at]` over the warps."""
    (total,) = arithmetic.in_registers([parts[(0, *at)]], str(parts.dtype))
    with T.unroll(1, parts.shape[0]) as warp:
        T.buffer_store(total.source, total + parts[(warp, *at)], [0])
    return total


def sum_across_cluster(part: Buffer, at: Sequence[Expr], blocks: int) -> list[Expr]:
    """Sum four neighbouring values from `part[*at]` on over the blocks of the cluster.

    A block's shared memory is freed when it exits, so all must meet again before any exits.
    """
    parts, place = T.alloc_local((blocks, 4), part.dtype), part.ptr_to(list(at))
    with T.unroll(blocks) as rank:
        four = [parts[rank, c] for c in range(4)]
        if blocks > 1:
            T.evaluate(T.ptx.ld.shared__cluster.v4.b32(*four, memory.in_block(rank, place)))
        else:
            T.evaluate(T.ptx.ld.shared.v4.b32(*four, T.cuda.cvta_generic_to_shared(place)))
    with T.unroll(4) as c, T.unroll(1, blocks) as rank:
        T.buffer_store(parts, parts[0, c] + parts[rank, c], [0, c])
    return [parts[0, c] for c in range(4)]
