"""Grouped products and experts on a CPU.

A thread has the same columns of every expert. So the work is even whatever the routing, and a
token's results are added up in the order of its experts, by one thread.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload, get_operator
from tuner.ops.moe.declaration import Given, biased, gate_up_row, is_expert, mixed, parameters
from tuner.ops.moe.options import ExpertsSpec
from tuner.ops.tir.blocks import block_buffer, opaque_block
from tuner.ops.tir.expressions import as_float
from tuner.ops.tir.parameters import prim_func, scratch_parameter
from tuner.schedules.common import polynomials
from tuner.schedules.cpu.experts.config import BLOCK_ROWS, ExpertsConfig
from tuner.schedules.cpu.experts.panels import run_decoded
from tuner.schedules.cpu.experts.product import Product, kept
from tuner.schedules.cpu.experts.scratch import arrays
from tuner.schedules.device import Device, vector_lanes


def trace(config: ExpertsConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    op = get_operator(workload.op)

    @prim_func
    def main() -> None:
        given, values = parameters(op, workload)
        sizes = dict(zip(op.size_names, values, strict=True))
        scratch, start, held = scratch_parameter(), T.int64(0), {}
        with opaque_block("root"):
            for name, (dtype, shape) in arrays(op.name, sizes).items():
                held[name] = T.decl_buffer(shape, dtype, scratch.data, elem_offset=start, align=4)
                start += math.prod(shape)
            kernel = _Kernel(config, ExpertsSpec.of(workload), vector_lanes(device), given, held)
            getattr(kernel, op.name)(*sizes.values())

    return polynomials.expanded(main)


class _Kernel:
    def __init__(
        self, config: ExpertsConfig, spec: ExpertsSpec, lanes: int, given: Given, held: Given
    ) -> None:
        self.config, self.width, self.spec, self.lanes = config, config.columns, spec, lanes
        self.given, self.held = given, held

    def grouped_gemm(self, m: Any, groups: Any, n: Any, k: Any) -> None:
        given, y = self.given, self.given["y"]
        self._copy_x()
        count, end = self._list_blocks(groups, lambda at: T.min(given["offsets"][at], m))
        with T.serial(end, m) as i, T.serial(n) as j:
            T.buffer_store(y, T.cast(0, y.dtype), [i, j])
        with self._tasks(n, count) as (first, columns, group, start, rows):
            sums = self._sums(self.held["x"], lambda i: start + i, rows, "w", group, first, columns)

            def result(i: Any, j: Any) -> None:
                total = biased(sums[i, j], given, "bias", group, first + j)
                T.buffer_store(y, T.cast(total, y.dtype), [start + i, first + j])

            self._each(rows, columns, result)

    def moe(self, tokens: Any, experts: Any, k: Any, hidden: Any, inner: Any) -> None:
        self._copy_x()
        self._sort(tokens * k, experts, k)
        count, _ = self._list_blocks(experts, lambda at: self.held["ends"][at])
        with self._tasks(inner, count) as task:
            self._gate_up(k, inner, *task)
        with T.parallel(T.ceildiv(hidden, self.width)) as index, opaque_block("down"):
            self._down(tokens, k, count, *self._columns(index, hidden))

    def _copy_x(self) -> None:
        x, copy = self.given["x"], self.held["x"]
        with T.serial(x.shape[0]) as i, T.serial(x.shape[1]) as r:
            T.buffer_store(copy, as_float(x[i, r]), [i, r])

    def _sort(self, count: Any, experts: Any, k: Any) -> None:
        """A counting sort, which leaves out every pair that has no expert."""
        ids, ends, total = self.given["ids"], self.held["ends"], block_buffer("int32", 1)

        def count_pairs(each: Callable[[Any, Any], None]) -> None:
            with T.serial(count // k) as token, T.serial(k) as slot:
                expert = T.Bind(ids[token, slot])
                with T.If(is_expert(expert, experts)), T.Then():
                    each(T.cast(token * k + slot, "int32"), ends[expert])
                    T.buffer_store(ends, ends[expert] + 1, [expert])

        with T.serial(experts) as expert:
            T.buffer_store(ends, 0, [expert])
        count_pairs(lambda *_: None)
        T.buffer_store(total, 0, [0])
        with T.serial(experts) as expert:
            T.buffer_store(total, total[0] + ends[expert], [0])
            T.buffer_store(ends, total[0] - ends[expert], [expert])
        count_pairs(lambda pair, place: T.buffer_store(self.held["pairs"], pair, [place]))

    def _list_blocks(self, groups: Any, end_of: Callable[[Any], Any]) -> list[Any]:
        """Return their count, and where the last one ends."""
        blocks, state = self.held["blocks"], block_buffer("int64", 2)
        count, start = state[0], state[1]
        for at in range(2):
            T.buffer_store(state, T.int64(0), [at])
        with T.serial(groups) as group, T.While(start < T.cast(end_of(group), "int64")):
            rows = T.min(T.cast(end_of(group), "int64") - start, BLOCK_ROWS)
            for at, value in enumerate((group, start, rows)):
                T.buffer_store(blocks, T.cast(value, "int32"), [count, at])
            T.buffer_store(state, count + 1, [0])
            T.buffer_store(state, start + rows, [1])
        return kept(count, start)

    def _columns(self, index: Any, n: Any) -> list[Any]:
        return kept(index * self.width, T.min(n - index * self.width, self.width))

    def _block(self, index: Any) -> list[Any]:
        return kept(*(self.held["blocks"][index, at] for at in range(3)))

    @contextmanager
    def _tasks(self, n: Any, blocks: Any) -> Iterator[list[Any]]:
        """Yield a task's first column and their count, its expert, and likewise its rows."""
        with T.parallel(T.ceildiv(n, self.width) * blocks) as index, opaque_block("task"):
            yield [*self._columns(index // blocks, n), *self._block(index % blocks)]

    def _multiply(self, x: Any, row_of: Any, rows: Any, w: str, *rest: Any) -> None:
        product = Product(self.config, self.spec, self.lanes, x, row_of, rows, self.given[w], *rest)
        if self.spec.plain:
            product.run()
        else:
            with opaque_block("decoded"):
                run_decoded(product, self.given.get(f"{w}_scale"))

    def _sums(self, x: Any, row_of: Any, rows: Any, w: str, *where: Any) -> Any:
        sums = block_buffer("float32", BLOCK_ROWS, self.width)
        self._multiply(x, row_of, rows, w, *where, lambda *at: (sums, [*at]))
        return sums

    def _each(self, rows: Any, columns: Any, element: Callable[[Any, Any], None]) -> None:
        lanes = self.lanes
        with T.serial(rows) as i:
            with T.serial(columns // lanes) as vector, T.vectorized(T.int64(lanes)) as lane:
                element(i, vector * lanes + lane)
            with T.serial(columns // lanes * lanes, columns) as j:
                element(i, j)

    def _gate_up(
        self, k: Any, inner: Any, first: Any, columns: Any, expert: Any, start: Any, rows: Any
    ) -> None:
        """Gates and ups that alternate are one run of columns, and otherwise two."""
        spec, given, held, width = self.spec, self.given, self.held, self.width
        sums, step = block_buffer("float32", BLOCK_ROWS, spec.parts * width), 1 + spec.interleaved
        with T.serial(T.int64(spec.parts // step)) as part, opaque_block("part"):
            self._multiply(
                held["x"], lambda i: held["pairs"][start + i] // k, rows, "gate_up", expert,
                gate_up_row(part, first, inner, spec), columns * step,
                lambda i, j: (sums, [i, part * width + j]),
            )  # fmt: skip
        both = block_buffer("float32", spec.parts, width)

        def add_bias(i: Any, _: Any, j: Any) -> None:
            for part in range(spec.parts):
                own, row = (
                    sums[i, gate_up_row(part, j, width, spec)],
                    gate_up_row(part, first + j, inner, spec),
                )
                T.buffer_store(both, biased(own, given, "gate_up_bias", expert, row), [part, j])

        def activate(i: Any, _: Any, j: Any) -> None:
            T.buffer_store(
                held["inner"], mixed(lambda at: both[at, j], spec), [start + i, first + j]
            )

        with T.serial(rows) as i:
            for stage in (add_bias, activate):
                self._each(1, columns, partial(stage, i))

    def _down(self, tokens: Any, k: Any, blocks: Any, first: Any, columns: Any) -> None:
        """The copy of x has been read, so it takes the totals."""
        given, held, totals, y = self.given, self.held, self.held["x"], self.given["y"]
        self._each(
            tokens, columns, lambda i, j: T.buffer_store(totals, T.float32(0), [i, first + j])
        )
        with T.serial(blocks) as index, opaque_block("block"):
            expert, start, rows = self._block(index)
            sums = self._sums(
                held["inner"], lambda i: start + i, rows, "down", expert, first, columns
            )
            with T.serial(rows) as i, opaque_block("row"):
                token, slot = kept(held["pairs"][start + i] // k, held["pairs"][start + i] % k)

                def add(_: Any, j: Any) -> None:
                    own = biased(sums[i, j], given, "down_bias", expert, first + j)
                    total = totals[token, first + j] + own * given["weights"][token, slot]
                    T.buffer_store(totals, total, [token, first + j])

                self._each(1, columns, add)

        def store(i: Any, j: Any) -> None:
            T.buffer_store(y, T.cast(totals[i, first + j], y.dtype), [i, first + j])

        self._each(tokens, columns, store)
