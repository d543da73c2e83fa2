"""Fetch the next row while this one's result is written.

Only a row's first pass reads memory and only its last writes it, so each would otherwise leave the
bus idle in one direction.
"""

from typing import Any

import tvm_ffi
from tvm import s_tir, tirx
from tvm.script import tirx as T

_MARK = "tuner.prefetch"
_LINE_BITS = 512


def mark(sch: s_tir.Schedule, loop: s_tir.schedule.LoopRV, span: int) -> None:
    """Mark a loop that runs along a row, `span` columns at a step."""
    sch.annotate(loop, _MARK, span)


def next_row(func: tirx.PrimFunc, matrix: Any, row: Any) -> tirx.PrimFunc:
    """Rewrite the marked loop. A prefetch past a matrix's end is harmless."""

    def fetching(loop: tirx.For) -> tirx.Stmt:
        if _MARK not in loop.annotations:
            return loop
        span = int(loop.annotations[_MARK])
        places = (
            T.address_of(matrix[row + 1, loop.loop_var * span + column])
            for column in range(0, span, _LINE_BITS // matrix.dtype.bits)
        )
        # For reading, into L2, as data.
        hints = [tirx.call_intrin("void", "tirx.prefetch", at, 0, 2, 1) for at in places]
        body = tirx.SeqStmt([*map(tirx.Evaluate, hints), loop.body])
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, fetching)))
