"""Builders of TensorIR blocks, for declarations that are written in plain Python."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

Element = Callable[[Any, Any], Any]  # of a matrix, by its row and its column


@contextmanager
def grid_block(name: str, *extents: Any, reduced: Sequence[Any] = ()) -> Iterator[Any]:
    """Open a block in a nest of loops, and yield its one axis or the list of them."""
    wide = [T.cast(extent, "int64") for extent in (*extents, *reduced)]
    with T.grid(*wide) as loops, T.sblock(name):
        kinds = "S" * len(extents) + "R" * len(reduced)
        yield T.axis.remap(kinds, loops if len(wide) > 1 else [loops])


@contextmanager
def opaque_block(name: str) -> Iterator[None]:
    """Open a block that declares no reads or writes, so that TVM infers none."""
    with T.sblock(name):
        T.reads()
        T.writes()
        yield


def block_buffer(dtype: str, *shape: Any, scope: str = "global") -> tirx.Buffer:
    return T.sblock_alloc_buffer([T.cast(size, "int64") for size in shape], dtype, scope=scope)


def write_block(name: str, extent: Any, into: Any, row: Any, value: Callable[[Any], Any]) -> None:
    """`into[*row, j] = value(j)` for every j."""
    with T.serial(extent) as j, T.sblock(name):
        column = T.axis.spatial(extent, j, "int64")
        T.buffer_store(into, value(column), [*row, column])


def reduce_block(
    name: str, extent: Any, term: Callable[[Any], Any], combine: Callable[..., Any], identity: Any
) -> Any:
    """Reduce `term(j)` over every j."""
    total = T.sblock_alloc_buffer((1,), identity.ty.dtype)
    with T.serial(extent) as j, T.sblock(name):
        column = T.axis.reduce(extent, j, "int64")
        with T.init():
            T.buffer_store(total, identity, [0])
        T.buffer_store(total, combine(total[0], term(column)), [0])
    return total[0]


def compute(name: str, shape: Sequence[Any], value: Callable[..., Any], into: Any = None) -> Any:
    """A stage, as `te.compute` gives one. It is an fp32 buffer, unless it goes `into` a result."""
    into = block_buffer("float32", *shape) if into is None else into
    with grid_block(name, *shape) as axes:
        at = list(axes) if len(shape) > 1 else [axes]
        T.buffer_store(into, T.cast(value(*at), into.dtype), at)
    return into


def reduce(name: str, shape: Sequence[Any], term: Callable[..., Any], is_max: bool = False) -> Any:
    """A stage that has the fp32 sum, or the maximum, of terms along their last dimension."""
    totals = block_buffer("float32", *shape[:-1])
    with grid_block(name, *shape[:-1], reduced=shape[-1:]) as axes:
        at, own = tuple(axes)[:-1], term(*axes)
        with T.init():
            T.buffer_store(totals, T.min_value("float32") if is_max else T.float32(0), at)
        T.buffer_store(totals, T.max(totals[at], own) if is_max else totals[at] + own, at)
    return totals
