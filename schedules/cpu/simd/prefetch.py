"""Prefetches, which no schedule primitive can add. One past a matrix's end is harmless."""

from collections.abc import Callable, Iterable
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.script import tirx as T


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
