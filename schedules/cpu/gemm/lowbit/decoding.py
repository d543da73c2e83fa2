"""Decoding a low-bit block on a CPU, a vector at a time.

Sixteen neighbouring words of a block have the codes of two rows. Each place in those words is a
vector of one row's columns, so x is first copied in the order of the places.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tvm.script import tirx as T

from tuner.ops.tir.blocks import block_buffer
from tuner.ops.tir.expressions import as_float, rounded
from tuner.ops.weights.lowbit.declaration import code_value, scale_value
from tuner.ops.weights.lowbit.format import BLOCK_COLUMNS, BLOCK_ROWS, THREADS, LowBitFormat
from tuner.schedules.cpu.gemm.lowbit.config import LANES

Lanes = Callable[[Any], Any]  # a value for each lane, or for each group
PLACES = BLOCK_COLUMNS // LANES
_SHRINK = 2.0**-16


def column_of(place: int, lane: Any, format: LowBitFormat) -> Any:
    """The column of a block that a lane has, at a place."""
    (vector, rest), eights = divmod(place, format.per_word), format.per_word // 2
    return ((vector * 4 + lane % 4) * eights + rest // 2) * 8 + lane // 4 * 2 + rest % 2


def _shrinks(format: LowBitFormat) -> bool:
    """Whether values are rounded to 2^-16 of themselves, which the sums later make up for."""
    return format.dtype == "bf16" and format.codes != "mxfp4"


def growth(format: LowBitFormat) -> float:
    """What makes up for that, in a sum of decoded values."""
    return 1 / _SHRINK if _shrinks(format) else 1


def fill(into: Any, at: Sequence[Any], value: Lanes, lanes: int = LANES) -> None:
    with T.vectorized(T.int64(lanes)) as lane:
        T.buffer_store(into, value(lane), [*at, lane])


def spread(into: Any, at: Sequence[Any], values: Sequence[Any]) -> None:
    """Store a vector of values that need not lie side by side."""
    whole = T.Ramp(T.int64(0), T.int64(1), len(values))
    T.buffer_store(into, T.Shuffle(values, [*range(len(values))]), [*at, whole])


def _vector(value: Lanes) -> Any:
    made = block_buffer("float32", LANES)
    fill(made, [], value)
    return made


def decoded(words: Lanes, place: int, half: int, of_groups: list[Lanes], format: Any) -> Any:
    """One row's values at a place. `of_groups` has its scales, and then any zero points."""
    groups = [column_of(place, lane, format) // format.group_size for lane in range(LANES)]
    scale, *zero = numbers = [block_buffer("float32", LANES) for _ in of_groups]
    for into, source in zip(numbers, of_groups, strict=True):
        spread(into, [], [*map(source, groups)])
    vector, rest = divmod(place, format.per_word)
    bit = rest % 2 * 16 + (rest // 2 * 2 + half) * format.bits

    def scaled(lane: Any) -> Any:
        code = code_value(words(vector * THREADS * 4 + lane), bit, format)
        if format.codes == "int4":
            code -= zero[0][lane] if zero else T.float32(8)
        return code * scale[lane]

    exact = _vector(scaled)
    if _shrinks(format):  # the sum has no room for more than a bf16's bits of the smaller term
        both = _vector(lambda lane: exact[lane] * T.float32(_SHRINK) + exact[lane])
        return _vector(lambda lane: both[lane] - exact[lane])
    return (
        exact
        if format.codes == "mxfp4"
        else _vector(lambda lane: rounded(exact[lane], format.dtype))
    )


def in_place_order(row: Lanes, step: Any, k: Any, format: LowBitFormat) -> list[list[Any]]:
    """For each place, the values of a row of x that meet it at a step. Beyond K, they are zero."""
    own, first = block_buffer("float32", BLOCK_COLUMNS), step * BLOCK_COLUMNS
    with T.If(first + BLOCK_COLUMNS <= k):
        with T.Then():
            fill(own, [], lambda c: as_float(row(first + c)), BLOCK_COLUMNS)
        with T.Else(), T.serial(T.int64(BLOCK_COLUMNS)) as c:
            value = as_float(row(T.min(first + c, k - 1)))
            T.buffer_store(own, T.Select(first + c < k, value, T.float32(0)), [c])
    return [[own[column_of(at, lane, format)] for lane in range(LANES)] for at in range(PLACES)]


def viewed(w: Any, size: int) -> Any:
    """A weight's blocks as unsigned numbers of so many bytes, or as words."""
    kind = "int32" if size == 4 else f"uint{8 * size}"
    return T.decl_buffer((*w.shape[:-1], int(w.shape[-1]) // size), kind, w.data, align=1)


def numbers(
    w: Any, block: Sequence[Any], first: Any, rows: int, format: LowBitFormat
) -> Callable[[Any], list[Lanes]]:
    """Decode the scales and any zero points of some rows of a block, in the order of its pairs."""
    scales, zeros = (block_buffer("float32", format.groups, rows) for _ in range(2))

    def stored(byte: int, size: int, index: Any) -> Any:
        view = viewed(w, size)
        return lambda at: T.cast(view[(*block, byte // size + index + at)], "int32")

    factor = stored(format.factor_at, 4, 0)(0) if format.codes == "nvfp4" else None
    with T.serial(format.groups) as group:
        scale = stored(format.scales_at, format.scale_bytes, group * BLOCK_ROWS + first)
        fill(scales, [group], lambda at: scale_value(scale(at), factor, format), rows)
        if format.zero_points:
            zero = stored(format.zeros_at, 1, group * BLOCK_ROWS + first)
            fill(zeros, [group], lambda at: as_float(zero(at)), rows)
    used = (scales, zeros)[: 1 + format.zero_points]
    return lambda row: [partial(lambda own, group: own[group, row], own) for own in used]
