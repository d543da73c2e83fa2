"""The parameters of a Hopper GEMM, and what follows from their types."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.sym import Analyzer

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.epilogue import Per
from tuner.ops.gemm.declaration import later_parameters, rows_of_w
from tuner.ops.gemm.epilogue import epilogue_of
from tuner.ops.gemm.options import GemmSpec, stacked_names
from tuner.ops.weights.expanded import rows_in
from tuner.ops.weights.sparse.format import block_of
from tuner.schedules.cuda.collective.epilogue import ThreadEpilogue
from tuner.schedules.cuda.layouts import TMA_ALIGNMENT
from tuner.schedules.cuda.ptx.memory import View, address
from tuner.schedules.cuda.ptx.tma import Multicast
from tuner.schedules.cuda.signature import argument, scratch_argument, size
from tuner.schedules.cuda.sm90.gemm.base import STACK_ROWS, traits_for, w_factor
from tuner.schedules.cuda.sm90.gemm.stacks import Stack, StackedVector


class Operands:
    """K counts torch's elements, which are pairs for fp4. `steps` k-tiles of `stride` cover it."""

    def __init__(self, spec: GemmSpec) -> None:
        self.spec, self.traits = spec, traits_for(spec)
        self.m, self.n, self.stored_k = size("m"), rows_of_w(spec, "int32"), size("k")
        self.stride = self.traits.loaded_bytes // DTYPES[spec.x_dtype].itemsize
        self.steps = T.truncdiv(self.stored_k + self.stride - 1, self.stride)
        self.extras: tuple[str, ...] = ()  # the kernel's parameters beyond the operator's
        if spec.sparse:
            self.steps, self.extras = size("steps"), ("scratch", "windows")
        # TVM's bindings take int32 accumulators as uint32.
        self.acc_type = "uint32" if spec.x_dtype in ("int8", "fp4") else "float32"

    def declare(self) -> None:
        """Add the parameters to the function that is being traced."""
        spec, m, n, k = self.spec, self.m, self.n, self.stored_k
        self.x = argument("x", (m, k), spec.x_dtype, (size("x_stride"), 1))
        if spec.sparse:
            blocks = [size("blocks"), *(size(f"{name}_blocks") for name in spec.w_names[1:])]
            self._declare_packed(blocks, self.steps, block_of(spec.w_dtype).nbytes)
            self.windows = T.arg("windows", T.int32())
            self.lifted = View(scratch_argument().data, (m, self.steps * self.stride), self.x.dtype)
        elif spec.expanded:
            blocks = [size(f"{name}_blocks") for name in spec.w_names]
            self._declare_packed(blocks, size("steps"), *spec.expanded.packed_shape(0, 0)[2:])
        else:
            rows = [Analyzer().simplify(n // spec.w_parts)] * spec.w_parts
            rows = [size(f"{name}_rows") for name in spec.w_names] if spec.stack else rows
            self.w_parts = [
                argument(name, (own, k), spec.w_dtype, (size(f"{name}_stride"), 1))
                for name, own in zip(spec.w_names, rows, strict=True)
            ]
            self.stack = Stack(rows)
        if spec.norm:
            self.gain = argument("gain", (k,), spec.x_dtype)
        self.given = (
            self._stacked_operands()
            if spec.stack
            else later_parameters(spec, m, n, "int32", TMA_ALIGNMENT)
        )
        self.y, doubled = self.given["y"], [spec.x_dtype, spec.w_dtype].count("fp4")
        self.epilogue = ThreadEpilogue(epilogue_of(spec), self.given, 0.5**doubled / w_factor(spec))

    def _declare_packed(self, blocks: Sequence[Expr], *rest: Expr) -> None:
        """Each part of w has so many blocks of rows, and the rest of its shape in common."""
        self.w_parts = [
            argument(name, (own, *rest), self.spec.stored_dtype)
            for name, own in zip(self.spec.w_names, blocks, strict=True)
        ]
        self.stack = Stack([own * rows_in(1 + len(rest)) for own in blocks])

    def _stacked_operands(self) -> dict[str, Any]:
        """The epilogue of a stacked w has only vectors, and a tensor of each for each part of w.

        Those of columns are stacked likewise. Those of rows are all the same, so the last is read.
        """
        given: dict[str, Any] = {}
        for step in epilogue_of(self.spec).operands():
            names = stacked_names(step.name, self.spec.stack)
            sizes = [self.m] * len(names) if step.per == Per.ROW else self.stack.rows
            parts = [argument(name, (n,), step.dtype) for name, n in zip(names, sizes, strict=True)]
            is_stacked = step.per == Per.COLUMN
            given[step.name] = StackedVector(self.stack, parts) if is_stacked else parts[-1]
        return given | {"y": argument("y", (self.m, self.n), self.spec.out_dtype)}

    def box_rows(self, rows: int) -> int:
        """The height of the boxes in which a block loads so many rows of w."""
        return math.gcd(rows, STACK_ROWS) if self.spec.stack else rows // self.spec.w_parts

    def w_boxes(
        self, descriptors: Sequence[Expr], column: Expr, tile_n: int, multicast: Multicast
    ) -> Iterator[tuple[Expr, Expr, Expr]]:
        """A block's boxes of a tile: each one's descriptor, and its row in a stage and in w."""
        rows = tile_n // multicast.count
        if self.spec.stack:
            for first in range(0, rows, self.box_rows(rows)):
                own = multicast.own * rows + first
                found = self.stack.address(
                    column + own, lambda at, _: T.address_of(descriptors[at])
                )
                yield found, own, self.stack.pick(column + own, lambda _, within: within)
            return
        parts, own = self.spec.w_parts, multicast.own * self.box_rows(rows)
        for part, descriptor in enumerate(descriptors):
            yield descriptor, part * (tile_n // parts) + own, column // parts + own

    def w_address(self, row: Expr, column: Expr) -> Expr:
        """The address of an element of a dense w, whether or not it is in parts."""
        if self.spec.stack:
            return self.stack.address(row, lambda at, own: address(self.w_parts[at], own, column))
        if self.spec.w_parts == 1:
            return address(self.w_parts[0], row, column)
        either = (T.reinterpret("int64", address(part, row // 2, column)) for part in self.w_parts)
        return T.reinterpret("handle", T.Select(row % 2 == 0, *either))
