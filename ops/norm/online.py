"""The online form of a recipe's two passes, which finds both numbers in one read of the row.

Each lane takes its own values a few at a time. It keeps the first pass's number for those that it
has seen, and rebases the second pass's totals whenever that number moves. The lanes' totals are
rebased once more, to the whole row's number.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tvm.script import tirx as T

from tuner.ops.norm.recipes import Pass, Row, combine, identity
from tuner.ops.tir.blocks import reduce_block, single_block
from tuner.ops.tir.expressions import as_float

_CHUNK = 8  # values that a lane loads before it needs any
_TOTAL, _NUMBER, _COUNT, _LATER = range(4)  # a lane's state; the second pass's totals come last


def find_numbers(
    recipe: Sequence[Pass], row: Row, value: Callable[[Any], Any], k: Any, lanes: int
) -> None:
    """Append both to `row.numbers`, through the block `lane` and then reductions over the lanes."""
    first, second = recipe
    size, width = _LATER + len(second.terms), T.int64(lanes)
    states = T.sblock_alloc_buffer((T.int64(size), width), "float32")

    def rebased(state: Callable[[int], Any], t: int, number: Any) -> Any:
        assert second.rebase
        moved = state(_NUMBER) - number
        return second.rebase(row, second.terms[t], state(_LATER + t), state(_COUNT), moved)

    def absorb(own: Any, start: Any) -> None:
        def put(at: int, new: Any) -> None:
            T.buffer_store(own, new, [at])

        def add(at: int, step: Pass, term: Any, i: Any) -> None:
            inside = T.Select(start + i * width < k, term, identity(step.reducer))
            put(at, combine(step.reducer, own[at], inside))

        chunk = T.sblock_alloc_buffer((_CHUNK,), "float32", scope="local")
        with T.unroll(_CHUNK) as i:
            T.buffer_store(chunk, first.update(row, value(T.min(start + i * width, k - 1))), [i])
        with T.unroll(_CHUNK) as i:
            add(_TOTAL, first, first.terms[0](chunk[i]), i)
        count = own[_COUNT] + as_float(T.min(T.ceildiv(k - start, width), _CHUNK))
        number = first.number(replace(row, width=count), own[_TOTAL])
        for t in range(len(second.terms)):
            put(_LATER + t, rebased(own.__getitem__, t, number))
        put(_NUMBER, number)
        put(_COUNT, count)
        so_far = replace(row, numbers=[own[_NUMBER]])
        for t, term in enumerate(second.terms):
            with T.unroll(_CHUNK) as i:
                add(_LATER + t, second, term(second.update(so_far, chunk[i])), i)

    with T.serial(width) as loop, T.sblock("lane"):
        lane = T.axis.spatial(width, loop, "int64")
        own = T.sblock_alloc_buffer((size,), "float32", scope="local")
        for at in range(size):
            T.buffer_store(own, identity(first.reducer) if at < _COUNT else T.float32(0), [at])
        with T.serial(T.ceildiv(k - lane, width * _CHUNK)) as step:
            absorb(own, lane + step * width * _CHUNK)
        with T.unroll(size) as at:
            T.buffer_store(states, own[at], [at, lane])

    def over_lanes(at: int, step: Pass, term: Callable[[Any], Any]) -> Any:
        reducer = partial(combine, step.reducer), identity(step.reducer)
        return reduce_block(f"reduce{at}", width, term, *reducer)

    def later(t: int, lane: Any) -> Any:
        return rebased(lambda at: states[at, lane], t, row.numbers[0])

    total = over_lanes(0, first, lambda lane: states[_TOTAL, lane])
    row.numbers.append(single_block("number0", first.number(row, total)))
    totals = [over_lanes(1 + t, second, partial(later, t)) for t in range(len(second.terms))]
    row.numbers.append(single_block("number1", second.number(row, *totals)))
