"""Blocks of TensorIR that run along one row, for use inside that row's own block."""

from collections.abc import Callable
from typing import Any

from tvm.script import tirx as T


def write_block(name: str, extent: Any, into: Any, row: Any, value: Callable[[Any], Any]) -> None:
    """`into[*row, j] = value(j)` for every j."""
    with T.serial(extent) as j, T.sblock(name):
        column = T.axis.spatial(extent, j, "int64")
        T.buffer_store(into, value(column), [*row, column])


def reduce_block(
    name: str, extent: Any, term: Callable[[Any], Any], combine: Callable[..., Any], identity: Any
) -> Any:
    """The combination of `term(j)` over every j."""
    total = T.sblock_alloc_buffer((1,), identity.ty.dtype)
    with T.serial(extent) as j, T.sblock(name):
        column = T.axis.reduce(extent, j, "int64")
        with T.init():
            T.buffer_store(total, identity, [0])
        T.buffer_store(total, combine(total[0], term(column)), [0])
    return total[0]


def single_block(name: str, value: Any) -> Any:
    """An fp32 value, computed once."""
    kept = T.sblock_alloc_buffer((1,), "float32")
    write_block(name, T.int64(1), kept, (), lambda _: value)
    return kept[0]
