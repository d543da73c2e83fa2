"""Writing to a paged cache in TensorIR. A row is one head of one token."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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


class Loops:
    """How rows and their columns are gone through. A template has its own."""

    def rows(self, count: Any) -> AbstractContextManager[Any]:
        return T.serial(count)  # type: ignore[no-any-return]

    def columns(self, count: int) -> AbstractContextManager[Any]:
        return T.serial(T.int64(count))  # type: ignore[no-any-return]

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

    def store(name: str, token: Any, head: Any, slot: Any) -> None:
        into, value = given[f"{name}_cache"], source(name, token, head)
        each = dict(cache.scales).get(f"{name}_scale")
        with own.columns(cache.dim if name == "k" else cache.v_dim) as j:
            element = value(j)
            if cache.dtype == "fp8":
                element = rounded(as_float(element), workload.dtype)
                if each is not None:
                    element = element / given[f"{name}_scale"][head if each else 0]
                element = nearest_code(element, "fp8")
            at = [slot // cache.page, slot % cache.page, head, j]
            T.buffer_store(into, T.cast(element, into.dtype), at)

    @prim_func
    def main() -> None:
        given.update({t.name: strided(t.name, t.shape, t.dtype) for t in op.operands(sized)})
        heads = kv_heads + size["heads"] if has_rope else kv_heads
        with opaque_block("root"), own.rows(size["tokens"] * heads) as row:
            token, head = T.truncdiv(row, heads), T.truncmod(row, heads)
            slot = given["slots"][token]
            own.require(slot < size["pages"] * cache.page)
            with _when(T.And(head < kv_heads, slot >= 0)):
                for name in "kv":
                    store(name, token, head, slot)
            if has_rope:
                with _when(head >= kv_heads), own.columns(cache.dim) as j:
                    value, into = source("q", token, head - kv_heads)(j), given["q_out"]
                    T.buffer_store(into, T.cast(value, into.dtype), [token, head - kv_heads, j])

    return main
