"""Writing to a paged cache in TensorIR. A row is one head of one token."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.attention.cache import Cache
from tuner.ops.attention.sequences import strided
from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Workload
from tuner.ops.rope.declaration import turned
from tuner.ops.tir.blocks import opaque_block
from tuner.ops.tir.expressions import as_float, nearest_code, rounded
from tuner.ops.tir.parameters import prim_func, size_vars


@dataclass(frozen=True)
class Move:
    """A row of k or of v, on its way from `source[row]` to `into[place]`."""

    source: tirx.Buffer
    row: tuple[Any, Any]
    into: tirx.Buffer
    place: tuple[Any, Any, Any]
    value: Callable[[Any], Any]  # of a column, after any rotation
    encoded: Callable[[Any], Any]  # a value as the cache holds it
    is_turned: bool

    @property
    def width(self) -> int:
        return int(self.into.shape[3])


class Loops:
    """How rows and their columns are gone through. A template has its own."""

    def rows(self, count: Any, tensors: Sequence[tirx.Buffer]) -> AbstractContextManager[Any]:
        return T.serial(count)  # type: ignore[no-any-return]

    def columns(self, count: int) -> AbstractContextManager[Any]:
        return T.serial(T.int64(count))  # type: ignore[no-any-return]

    def store(self, moves: Sequence[Move]) -> None:
        for move in moves:
            with self.columns(move.width) as j:
                element = T.cast(move.encoded(move.value(j)), move.into.dtype)
                T.buffer_store(move.into, element, [*move.place, j])

    def require(self, condition: Any) -> None:
        """Stop the kernel unless it holds, where no caller has checked."""


@contextmanager
def _when(condition: Any) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def declare(op: Operator, workload: Workload, loops: Loops | None = None) -> tirx.PrimFunc:
    """The head sizes and the page are fixed, and the other sizes are run-time values."""
    own, cache, given = loops or Loops(), Cache.of(workload), dict[str, Any]()
    size = dict(zip(op.size_names, size_vars(*op.size_names), strict=True))
    sized = workload.resized({name: size[name] for name in size.keys() - {"dim"}})
    has_rope, kv_heads = "pairs" in size, size["kv_heads"]

    def source(name: str, token: Any, head: Any) -> Callable[[Any], Any]:
        x, is_turned = given[name], has_rope and name != "v"
        if not is_turned:
            return lambda j: x[token, head, j]
        angles = given["cos"], given["sin"]
        return lambda j: turned(workload, size["pairs"], x, *angles, token, head, j)

    def encoded(name: str, head: Any, element: Any) -> Any:
        if cache.dtype != "fp8":
            return element
        element = rounded(as_float(element), workload.dtype)
        if (each := dict(cache.scales).get(f"{name}_scale")) is not None:
            element = element / given[f"{name}_scale"][head if each else 0]
        return nearest_code(element, "fp8")

    def move(name: str, token: Any, head: Any, slot: Any) -> Move:
        place = slot // cache.page, slot % cache.page, head
        return Move(
            given[name], (token, head), given[f"{name}_cache"], place, source(name, token, head),
            partial(encoded, name, head), has_rope and name == "k",
        )  # fmt: skip

    @prim_func
    def main() -> None:
        given.update({t.name: strided(t.name, t.shape, t.dtype) for t in op.operands(sized)})
        heads = kv_heads + size["heads"] if has_rope else kv_heads
        with opaque_block("root"), own.rows(size["tokens"] * heads, [*given.values()]) as row:
            token, head = T.truncdiv(row, heads), T.truncmod(row, heads)
            slot = given["slots"][token]
            own.require(slot < size["pages"] * cache.page)
            with _when(T.And(head < kv_heads, slot >= 0)):
                own.store([move(name, token, head, slot) for name in "kv"])
            if has_rope:
                with _when(head >= kv_heads), own.columns(cache.dim) as j:
                    value, into = source("q", token, head - kv_heads)(j), given["q_out"]
                    T.buffer_store(into, T.cast(value, into.dtype), [token, head - kv_heads, j])

    return main
