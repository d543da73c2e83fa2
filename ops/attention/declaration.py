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

from tuner.ops.attention.modifiers import modified
from tuner.ops.attention.sequences import Contiguous, Paged
from tuner.ops.attention.tiling import Tiling
from tuner.ops.attention.variant import Variant
from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Workload
from tuner.ops.tir.blocks import block_buffer, grid_block, opaque_block
from tuner.ops.tir.expressions import as_float, fp8_value
from tuner.ops.tir.parameters import parameter, prim_func, scratch_parameter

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

    def __init__(self, io: Contiguous, variant: Variant, task: Any) -> None:
        io.seek(task)
        self.io, self.variant, self.given, self.dim = io, variant, io.given, io.cache.dim
        tiling = self.tiling = io.tiling
        self.padded = math.ceil(io.cache.v_dim / tiling.tile_dim) * tiling.tile_dim
        self.first = self._seen(0, 0)[0]
        self.end = self._seen(tiling.panels - 1, tiling.width - 1)[1]
        self.steps = tiling.key_tiles(T.max(self.end - self.first, 0))

    def _tile(self, *shape: int, dtype: str = "float32") -> Any:
        return block_buffer(dtype, *shape, scope=self.tiling.scope)

    def _row(self, panel: Any, i: Any) -> Any:
        return self.io.top + panel * self.tiling.width + i

    def _place(self, panel: Any, i: Any) -> tuple[Any, Any]:
        """A row's head and query. Rows past the last query repeat it."""
        io, row = self.io, self._row(panel, i)
        query, head = T.truncdiv(row, io.group), T.truncmod(row, io.group)
        return io.kv_head * io.group + head, T.min(query, io.queries - 1)

    def _seen(self, panel: Any, i: Any) -> tuple[Any, Any]:
        return self.io.mask.seen(self._place(panel, i)[1], self.io.queries, self.io.valid)

    def _scaled(self, value: Any, name: str) -> Any:
        """Times any scale of the keys or the values."""
        each = dict(self.io.cache.scales).get(name)
        return value if each is None else value * self.given[name][self.io.kv_head if each else 0]

    def start(self, scale: Any) -> None:
        panels, width, q = self.tiling.panels, self.tiling.width, self.given["q"]
        self.scaled = self._tile(panels, self.dim, width)
        self.acc = self._tile(panels, self.padded, width)
        self.largest, self.total = self._tile(panels, width), self._tile(panels, width)
        self.bounds = self._tile(panels, 2, width, dtype="int32")
        with _nest("queries", (panels, width, self.dim)) as (p, i, r):
            value = as_float(q[(*self.io.row(*self._place(p, i)), r)])
            T.buffer_store(self.scaled, value * self._scaled(scale, "k_scale"), [p, r, i])

        def bound(p: Any, side: Any, i: Any) -> Any:
            return T.cast(T.Select(side == 0, *self._seen(p, i)) - self.first, "int32")

        def position(p: Any, which: Any, i: Any) -> Any:
            head, query = self._place(p, i)
            at = self.io.valid[1] - self.io.queries + query
            return T.cast(T.Select(which == 0, head, at), "int32")

        _write("bounds", self.bounds, bound)
        if self.variant.score_mod:
            self.positions = self._tile(panels, 2, width, dtype="int32")
            _write("positions", self.positions, position)
        _write("clear_acc", self.acc, lambda *_: T.float32(0))
        _write("clear_total", self.total, lambda *_: T.float32(0))
        _write("clear_largest", self.largest, lambda *_: T.min_value("float32"))

    def _loaded(self, name: str, step: Any, width: int) -> Any:
        """Load a tile of k or v. It repeats the last key past the end, so padding is never read."""
        tile, cache = self._tile(self.tiling.tile_keys, width), self.io.cache
        dim = cache.dim if name == "k" else cache.v_dim
        decoded = fp8_value if cache.dtype == "fp8" else as_float

        def value(j: Any, r: Any) -> Any:
            key = T.min(self.first + step * self.tiling.tile_keys + j, self.end - 1)
            return decoded(self.io.stored(name, key, r))

        _write(f"load_{name}", tile, value, (self.tiling.tile_keys, dim))
        if width > dim:
            with _nest("pad", (self.tiling.tile_keys, width - dim)) as (j, r):
                T.buffer_store(tile, T.float32(0), [j, dim + r])
        return tile

    def _masked(self, step: Any, scores: Any, within: Sequence[Any], p: Any, j: Any, i: Any) -> Any:
        key = T.cast(step * self.tiling.tile_keys + j, "int32")
        seen = T.And(self.bounds[p, 0, i] <= key, key < self.bounds[p, 1, i])
        if "key_mask" in self.given:
            own = T.min(self.first + step * self.tiling.tile_keys + j, self.end - 1)
            seen = T.And(seen, T.cast(self.given["key_mask"][self.io.batch, own], "int32") != 0)
        return T.Select(seen, scores[(*within, p, j, i)], T.float32(-math.inf))

    def _modified(self, step: Any, scores: Any, p: Any, j: Any, i: Any) -> Any:
        key = T.cast(self.first + step * self.tiling.tile_keys + j, "int32")
        rows = [self.positions[p, at, i] for at in range(2)] if self.variant.score_mod else []

        def entry(*indices: Any) -> Any:
            return self.given["score_table"][indices]

        return modified(self.variant, entry, self.io.heads, scores[p, j, i], *rows, key)

    def multiply_qk(self, step: Any, scores: Any, within: Sequence[Any]) -> None:
        """Fill `scores[*within]` with a tile's QK product, and update the maxima in `largest`."""
        keys = self._loaded("k", step, self.dim)

        def product(p: Any, j: Any, i: Any, r: Any) -> Any:
            return keys[j, r] * self.scaled[p, r, i]

        def score(p: Any, i: Any, j: Any) -> Any:
            return self._masked(step, scores, within, p, j, i)

        if self.variant.changes_scores:
            plain = self._tile(self.tiling.panels, self.tiling.tile_keys, self.tiling.width)
            _fold("multiply", plain, self.dim, product, None)
            with _nest("modify", plain.shape) as at:
                T.buffer_store(scores, self._modified(step, plain, *at), [*within, *at])
        else:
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
        io, out = self.io, self.given["out"]
        with _nest("out", (self.tiling.panels, self.tiling.width, io.cache.v_dim)) as (p, i, r):
            (head, query), total = self._place(p, i), self.total[p, i]
            if self.variant.sinks:
                total += T.exp(as_float(self.given["sinks"][head]) - self.largest[p, i])
            value = self.acc[p, r, i] * self._scaled(1 / total, "v_scale")
            value = T.Select(self.total[p, i] == 0, T.float32(0), value)
            with T.If(self._row(p, i) < io.group * io.queries), T.Then():
                T.buffer_store(out, T.cast(value, out.dtype), [*io.row(head, query), r])


def declare(op: Operator, workload: Workload, tiling: Tiling = _PLAIN) -> tirx.PrimFunc:
    """The head sizes are fixed, and the other sizes are run-time values."""
    io = (Paged if "pages" in workload.shape else Contiguous)(workload, tiling)
    variant, tasks, keys = Variant.of(workload), io.tasks, io.keys
    workers = T.min(tasks, tiling.workers)

    def body(scale: Any, memory: Any) -> None:
        if tiling.full_row:
            shape = workers, tiling.key_tiles(keys), tiling.panels, tiling.tile_keys, tiling.width
            scores = T.decl_buffer([T.cast(n, "int64") for n in shape], "float32", memory.data)
        with T.serial(workers) as loop, opaque_block("worker"):
            worker = T.axis.spatial(workers, loop, "int64")
            with T.serial(T.ceildiv(tasks - worker, workers)) as iteration, opaque_block("task"):
                own = T.axis.opaque(tasks, iteration * workers + worker, "int64")
                task = _Task(io, variant, own)
                task.start(scale)
                if tiling.full_row:
                    task.full_row(scores, worker)
                else:
                    task.online()
                task.finish()

    @prim_func
    def main() -> None:
        io.declare()
        for own in variant.operands(io.heads, io.kv_heads):
            io.given[own.name] = parameter(own.name, own.shape, own.dtype)
        scale, memory = T.arg("scale", T.float32()), scratch_parameter()
        with opaque_block("root"):
            body(scale, memory)

    return op.signed(main, workload, ["scratch"] * tiling.full_row)
