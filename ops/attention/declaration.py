"""Attention in TensorIR.

It is declared tile by tile, since no schedule could bound the memory of a whole score matrix.
Every tile has its rows along the last axis, so softmax never reduces along that one.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.attention.mask import Mask
from tuner.ops.attention.tiling import Tiling
from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Workload
from tuner.ops.tir.blocks import block_buffer, grid_block, opaque_block
from tuner.ops.tir.expressions import as_float
from tuner.ops.tir.parameters import parameter, prim_func, scratch_parameter, size_vars

_PLAIN = Tiling()


@contextmanager
def _nest(name: str, extents: Sequence[Any]) -> Iterator[Any]:
    """A nest in its own scope: TVM schedules nothing in a scope that rewrites what it has read."""
    with T.sblock(f"{name}_scope"), grid_block(name, *extents) as place:
        yield place


def _write(name: str, into: Any, value: Callable[..., Any], extents: Any = None) -> None:
    with _nest(name, extents or into.shape) as at:
        T.buffer_store(into, value(*at), at)


def _fold(
    name: str, into: Any, count: int, term: Callable[..., Any], kept: Callable[..., Any] | None,
    combine: Callable[[Any, Any], Any] = operator.add, within: Sequence[Any] = (),
) -> None:  # fmt: skip
    """Combine `term(*place, r)` over `count` values of r, and then with `kept(old value, *place)`.

    The two blocks are `name` and `name_store`, and they fill `into[*within]`.
    """
    shape = list(into.shape)[len(within) :]
    with T.sblock(f"{name}_scope"):
        part = T.sblock_alloc_buffer(shape, "float32")
        with grid_block(name, *shape, reduced=[count]) as (*at, r):
            with T.init():
                start = T.float32(0) if combine is operator.add else T.min_value("float32")
                T.buffer_store(part, start, at)
            T.buffer_store(part, combine(part[tuple(at)], term(*at, r)), at)
        with grid_block(f"{name}_store", *shape) as at:
            place, value = (*within, *at), part[tuple(at)]
            T.reads(value)  # TVM would not schedule a block that admits to reading `into`
            T.buffer_store(into, combine(kept(into[place], *at), value) if kept else value, place)


class _Task:
    """A tile of rows, and the keys from `first` to `end` that any of them sees."""

    def __init__(self, tiling: Tiling, mask: Mask, given: dict[str, Any], task: Any) -> None:
        self.tiling, self.mask, self.given = tiling, mask, given
        _, heads, self.queries, dim = given["q"].shape
        _, kv_heads, keys, _ = given["k"].shape
        self.dim, self.group = int(dim), heads // kv_heads
        self.padded = math.ceil(self.dim / tiling.tile_dim) * tiling.tile_dim
        tiles = tiling.row_tiles(heads, kv_heads, self.queries)
        group = T.truncdiv(task, tiles)
        self.batch = T.truncdiv(group, kv_heads)
        self.kv_head = group - self.batch * kv_heads
        self.top = (task - group * tiles) * tiling.tile_rows
        bounds = (
            T.cast(given[name][self.batch], "int64") if name in given else None
            for name in ("kv_starts", "kv_lens")
        )
        self.valid = mask.valid(keys, *bounds)
        self.first = self._seen(0, 0)[0]
        self.end = self._seen(tiling.panels - 1, tiling.width - 1)[1]
        self.steps = tiling.key_tiles(T.max(self.end - self.first, 0))

    def _tile(self, *shape: int, dtype: str = "float32") -> Any:
        return block_buffer(dtype, *shape, scope=self.tiling.scope)

    def _row(self, panel: Any, i: Any) -> Any:
        return self.top + panel * self.tiling.width + i

    def _place(self, panel: Any, i: Any) -> tuple[Any, Any, Any]:
        """A row's batch, head and query. Rows past the last query repeat it."""
        row = self._row(panel, i)
        query, head = T.truncdiv(row, self.group), T.truncmod(row, self.group)
        return self.batch, self.kv_head * self.group + head, T.min(query, self.queries - 1)

    def _seen(self, panel: Any, i: Any) -> tuple[Any, Any]:
        return self.mask.seen(self._place(panel, i)[2], self.queries, self.valid)

    def start(self, scale: Any) -> None:
        panels, width, q = self.tiling.panels, self.tiling.width, self.given["q"]
        self.scaled = self._tile(panels, self.dim, width)
        self.acc = self._tile(panels, self.padded, width)
        self.largest, self.total = self._tile(panels, width), self._tile(panels, width)
        self.bounds = self._tile(panels, 2, width, dtype="int32")
        with _nest("queries", (panels, width, self.dim)) as (p, i, r):
            T.buffer_store(self.scaled, as_float(q[(*self._place(p, i), r)]) * scale, [p, r, i])

        def bound(p: Any, side: Any, i: Any) -> Any:
            return T.cast(T.Select(side == 0, *self._seen(p, i)) - self.first, "int32")

        _write("bounds", self.bounds, bound)
        _write("clear_acc", self.acc, lambda *_: T.float32(0))
        _write("clear_total", self.total, lambda *_: T.float32(0))
        _write("clear_largest", self.largest, lambda *_: T.min_value("float32"))

    def _loaded(self, name: str, step: Any, width: int) -> Any:
        """Load a tile of k or v. It repeats the last key past the end, so padding is never read."""
        tile, source = self._tile(self.tiling.tile_keys, width), self.given[name]

        def value(j: Any, r: Any) -> Any:
            key = T.min(self.first + step * self.tiling.tile_keys + j, self.end - 1)
            return as_float(source[self.batch, self.kv_head, key, r])

        _write(f"load_{name}", tile, value, (self.tiling.tile_keys, self.dim))
        if width > self.dim:
            with _nest("pad", (self.tiling.tile_keys, width - self.dim)) as (j, r):
                T.buffer_store(tile, T.float32(0), [j, self.dim + r])
        return tile

    def _masked(self, step: Any, scores: Any, within: Sequence[Any], p: Any, j: Any, i: Any) -> Any:
        key = T.cast(step * self.tiling.tile_keys + j, "int32")
        seen = T.And(self.bounds[p, 0, i] <= key, key < self.bounds[p, 1, i])
        if "key_mask" in self.given:
            own = T.min(self.first + step * self.tiling.tile_keys + j, self.end - 1)
            seen = T.And(seen, T.cast(self.given["key_mask"][self.batch, own], "int32") != 0)
        return T.Select(seen, scores[(*within, p, j, i)], T.float32(-math.inf))

    def multiply_qk(self, step: Any, scores: Any, within: Sequence[Any]) -> None:
        """Fill `scores[*within]` with a tile's QK product, and update the maxima in `largest`."""
        keys = self._loaded("k", step, self.dim)

        def product(p: Any, j: Any, i: Any, r: Any) -> Any:
            return keys[j, r] * self.scaled[p, r, i]

        def score(p: Any, i: Any, j: Any) -> Any:
            return self._masked(step, scores, within, p, j, i)

        _fold("multiply", scores, self.dim, product, None, within=within)
        _fold("largest", self.largest, self.tiling.tile_keys, score, lambda old, *_: old, T.max)

    def multiply_pv(
        self, step: Any, scores: Any, within: Sequence[Any], factors: Any = None
    ) -> None:
        """Add a tile's PV product to `acc`, which is first multiplied by any `factors`."""
        tiling, masked = self.tiling, partial(self._masked, step, scores, within)
        weights = self._tile(tiling.panels, tiling.tile_keys, tiling.width)
        _write("weigh", weights, lambda p, j, i: T.exp(masked(p, j, i) - self.largest[p, i]))

        def kept(old: Any, p: Any, *rest: Any) -> Any:
            return old if factors is None else old * factors[p, rest[-1]]

        count = tiling.tile_keys
        _fold("total", self.total, count, lambda p, i, j: weights[p, j, i], kept)
        values = self._loaded("v", step, self.padded)
        _fold("pv", self.acc, count, lambda p, r, i, j: values[j, r] * weights[p, j, i], kept)

    @contextmanager
    def _each_step(self, name: str) -> Iterator[Any]:
        with T.serial(self.steps) as step, T.sblock(name):
            yield T.axis.opaque(self.steps, step, "int64")

    def online(self) -> None:
        panels, width = self.tiling.panels, self.tiling.width
        with self._each_step("step") as step:
            scores = self._tile(panels, self.tiling.tile_keys, width)
            before, factors = self._tile(panels, width), self._tile(panels, width)
            _write("before", before, lambda p, i: self.largest[p, i])
            self.multiply_qk(step, scores, ())
            _write("factors", factors, lambda p, i: T.exp(before[p, i] - self.largest[p, i]))
            self.multiply_pv(step, scores, (), factors)

    def full_row(self, scores: Any, worker: Any) -> None:
        with self._each_step("scoring") as step:
            if self.tiling.scope == "global":
                self.multiply_qk(step, scores, (worker, step))
            else:  # TVM's barriers guard only shared memory: a thread may reread just what it kept
                tile = self._tile(*map(int, list(scores.shape)[2:]))
                self.multiply_qk(step, tile, ())
                with _nest("keep", tile.shape) as at:
                    T.buffer_store(scores, tile[tuple(at)], [worker, step, *at])
        with self._each_step("weighing") as step:
            self.multiply_pv(step, scores, (worker, step))

    def finish(self) -> None:
        """A row that has seen no key is zero."""
        out = self.given["out"]
        with _nest("out", (self.tiling.panels, self.tiling.width, self.dim)) as (p, i, r):
            total = self.total[p, i]
            value = T.Select(total == 0, T.float32(0), self.acc[p, r, i] * (1 / total))
            with T.If(self._row(p, i) < self.group * self.queries), T.Then():
                T.buffer_store(out, T.cast(value, out.dtype), [*self._place(p, i), r])


def declare(op: Operator, workload: Workload, tiling: Tiling = _PLAIN) -> tirx.PrimFunc:
    """The head size is fixed, and the other sizes are run-time values."""
    batch, heads, kv_heads, queries, keys = size_vars(*op.size_names[:-1])
    mask, dim = Mask.of(workload, T.min, T.max), T.int64(workload.shape["dim"])
    tasks = batch * kv_heads * tiling.row_tiles(heads, kv_heads, queries)
    workers = T.min(tasks, tiling.workers)

    def strided(name: str, *sizes: Any) -> Any:
        strides = [*(tirx.Var(f"{name}_stride{axis}", "int64") for axis in range(3)), T.int64(1)]
        return parameter(name, (batch, *sizes, dim), workload.dtype, strides)

    def body(given: dict[str, Any], scale: Any, memory: Any) -> None:
        if tiling.full_row:
            shape = workers, tiling.key_tiles(keys), tiling.panels, tiling.tile_keys, tiling.width
            scores = T.decl_buffer([T.cast(n, "int64") for n in shape], "float32", memory.data)
        with T.serial(workers) as loop, opaque_block("worker"):
            worker = T.axis.spatial(workers, loop, "int64")
            with T.serial(T.ceildiv(tasks - worker, workers)) as iteration, opaque_block("task"):
                own = T.axis.opaque(tasks, iteration * workers + worker, "int64")
                task = _Task(tiling, mask, given, own)
                task.start(scale)
                if tiling.full_row:
                    task.full_row(scores, worker)
                else:
                    task.online()
                task.finish()

    @prim_func
    def main() -> None:
        given = {name: strided(name, heads, queries) for name in ("q", "out")}
        given |= {name: strided(name, kv_heads, keys) for name in "kv"}
        bounds = (name for name in ("kv_starts", "kv_lens") if name in workload.options)
        given |= {name: parameter(name, (batch,), "int32") for name in bounds}
        if "key_mask" in workload.options:
            given["key_mask"] = parameter("key_mask", (batch, keys), "uint8")
        scale, memory = T.arg("scale", T.float32()), scratch_parameter()
        with opaque_block("root"):
            body(given, scale, memory)

    return op.signed(main, workload, ["scratch"] * tiling.full_row)
