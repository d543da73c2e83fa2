"""Prefetches, which no schedule primitive can add. One past a matrix's end is harmless."""

from collections.abc import Callable, Iterable
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx
from tvm.script import tirx as T

_MARK = "tuner.prefetch"
_LINE_BITS = 512


def hint(place: Any, level: int) -> Any:
    """A prefetch of an element, for reading, into a level of the cache."""
    return tirx.call_intrin("void", "tirx.prefetch", T.address_of(place), 0, 4 - level, 1)


def fetching(places: Iterable[Any], body: tirx.Stmt, level: int = 1) -> tirx.Stmt:
    """Put prefetches of some elements before a statement."""
    hints = [hint(place, level) for place in places]
    return tirx.SeqStmt([*map(tirx.Evaluate, hints), body]) if hints else body


def with_body(func: tirx.PrimFunc, variable: Any, new: Callable[[Any], Any]) -> tirx.PrimFunc:
    """Replace the body of a variable's loop with a function of that body."""

    def changed(loop: tirx.For) -> tirx.Stmt:
        if not loop.loop_var.same_as(variable):
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, new(loop.body))

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, changed)))


def mark(sch: s_tir.Schedule, loop: s_tir.schedule.LoopRV, span: int) -> None:
    """Mark a loop that runs along a row, `span` columns at a step."""
    sch.annotate(loop, _MARK, span)


def next_row(func: tirx.PrimFunc, matrix: Any, row: Any) -> tirx.PrimFunc:
    """In the marked loop, fetch the next row while this one's result is written.

    Only a row's first pass reads memory and only its last writes it, so each would otherwise leave
    the bus idle in one direction.
    """

    def changed(loop: tirx.For) -> tirx.Stmt:
        if _MARK not in loop.annotations:
            return loop
        span = int(loop.annotations[_MARK])
        columns = range(0, span, _LINE_BITS // matrix.dtype.bits)
        places = (matrix[row + 1, loop.loop_var * span + column] for column in columns)
        body = fetching(places, loop.body, level=2)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, changed)))
