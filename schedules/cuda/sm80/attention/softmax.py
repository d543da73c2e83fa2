"""Online softmax whose maxima lag: most tiles need no mask, no shuffle and no rescaling.

mma.sync shares its warp's issue slots with all of those, so they are put behind one rare branch.
"""

from collections.abc import Sequence
from functools import reduce

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.ptx.arithmetic import in_registers
from tuner.schedules.cuda.ptx.shuffles import ALL_LANES
from tuner.schedules.cuda.sm90.attention.softmax import Softmax
from tuner.schedules.generic.lowering.machine import only_if

_MOST_LAG = 8  # a weight may reach two to this power, which fp16 holds as exactly as 1


def update(softmaxes: Sequence[Softmax], accs: Sequence[Buffer], key: Expr) -> None:
    """Turn a warp's scores of the tile that starts at this key into weights."""
    all_offsets, reasons = [T.alloc_local((2,), "float32") for _ in softmaxes], list[Expr]()
    for softmax, offsets in zip(softmaxes, all_offsets, strict=True):
        softmax.modify(key)
        softmax.find_offsets(offsets)
        reasons += softmax.is_at_edge(key), softmax.has_large(offsets)
        for half in range(softmax.io.heads.halves):
            reasons.append(_peak(softmax, half) * softmax.rate - offsets[half] > _MOST_LAG)
    (is_needed,) = in_registers([reduce(T.bitwise_or, map(_as_bit, reasons))], "uint32")
    with only_if(T.cuda.ballot_sync(ALL_LANES, is_needed != 0) != 0):
        for softmax, offsets, acc in zip(softmaxes, all_offsets, accs, strict=True):
            softmax.mask_edges(key)
            softmax.raise_max()
            with T.unroll(acc.shape[1]) as at:
                T.buffer_store(acc, acc[0, at] * softmax.factors[at // 2 % 2], [0, at])
            softmax.find_offsets(offsets)
            softmax.subtract_large(offsets)
    for softmax, offsets in zip(softmaxes, all_offsets, strict=True):
        softmax.weigh(offsets)
        softmax.pack()


def _as_bit(condition: Expr) -> Expr:
    """Bits are joined without the branches that `or` would bring."""
    return T.cast(condition, "uint32")


def _peak(softmax: Softmax, half: int) -> Expr:
    """The largest of a thread's scores in one of its rows."""
    (peak,) = in_registers([softmax.scores[0, 2 * half]], "float32")
    with T.unroll(1, softmax.count // 2) as at:
        score = softmax.scores[0, at // 2 * 4 + 2 * half + at % 2]
        T.buffer_store(peak.source, T.max(peak, score), [0])
    return peak
