"""The GEMM for sm_80 and later: a block for each tile, and for each part of K.

A block turns its accumulators into rows of y in shared memory. With K split, those go to scratch,
and a second launch adds them up, always in the same order.
"""

import tvm_ffi
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import PrimFunc

from tuner.ops import Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.epilogue import Per
from tuner.ops.gemm.options import BLOCK, spec_of
from tuner.ops.weights.ggml.formats import PANEL
from tuner.ops.weights.lowbit.format import BLOCK_ROWS
from tuner.schedules.cuda.collective.epilogue import Loaded
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import memory, pdl
from tuner.schedules.cuda.ptx.arithmetic import in_registers
from tuner.schedules.cuda.ptx.memory import View, address
from tuner.schedules.cuda.signature import entry, scratch_argument
from tuner.schedules.cuda.sm80.gemm.config import MultistageConfig
from tuner.schedules.cuda.sm80.gemm.mainloop import Mainloop
from tuner.schedules.cuda.sm80.gemm.tile import Tile, tile_at
from tuner.schedules.cuda.sm80.launch import launch
from tuner.schedules.cuda.sm90.gemm.base import is_gated
from tuner.schedules.cuda.sm90.gemm.mainloop import lifting
from tuner.schedules.cuda.sm90.gemm.mainloop.block_scales import nearest_scale
from tuner.schedules.cuda.sm90.gemm.mainloop.packed import block_address
from tuner.schedules.cuda.sm90.gemm.operands import Operands
from tuner.schedules.device import Device
from tuner.schedules.generic.lowering.machine import only_if

_SUMMING_THREADS = 128


def trace(config: MultistageConfig, workload: Workload, device: Device) -> PrimFunc:
    io = Operands(spec_of(workload))

    def body() -> None:
        io.declare()
        kernel = _Kernel(config, io, device)
        if io.spec.sparse:
            with only_if(io.windows != 0):
                lifting.lift(io, io.windows, config.early_start)
        kernel.multiply()
        if config.split_k > 1:
            kernel.add_parts()

    @T.prim_func
    def main() -> None:
        body()

    extras = io.extras or ["scratch"] * (config.split_k > 1)
    return entry(main, workload, config.early_start, extras)


class _Kernel:
    """In the epilogue, a thread has four neighbouring columns of some rows."""

    def __init__(self, config: MultistageConfig, io: Operands, device: Device) -> None:
        self._config, self._io, self._device = config, io, device
        if config.split_k > 1:
            start = T.reinterpret(
                "int64", (io.lifted if io.spec.sparse else scratch_argument()).data
            )
            if io.spec.sparse:
                start += T.cast(T.Select(io.windows == 0, 0, io.m), "int64") * io.steps * ROW_BYTES
            kind = tvm_ffi.dtype(io.acc_type)
            self._parts = View(T.reinterpret("handle", start), (None, io.n), kind)

    def multiply(self) -> None:
        config, io, split = self._config, self._io, self._config.split_k
        rows, columns = T.ceildiv(io.m, config.tile_m), T.ceildiv(io.n, config.tile_n)
        with launch(rows * columns * split, config.threads) as (block, thread):
            row, column = tile_at(block // split, rows, columns)
            row, column = in_registers([row * config.tile_m, column * config.tile_n], "int32")
            mainloop, part = Mainloop(self._tile(thread, row, column)), block % split
            if config.early_start:
                pdl.wait()
            mainloop.run(*in_registers([io.steps * (part + at) // split for at in (0, 1)], "int32"))
            if config.early_start:
                pdl.launch_dependents()
            mainloop.publish(is_gated(io.spec))
            self._write(mainloop, row, column + mainloop.own_column, part)

    def add_parts(self) -> None:
        io, split, per_row = self._io, self._config.split_k, self._io.n // 4
        blocks = T.ceildiv(io.m * per_row, _SUMMING_THREADS)
        with launch(blocks, _SUMMING_THREADS) as (block, thread):
            pdl.wait_and_launch_dependents(self._config.early_start)
            index = block * _SUMMING_THREADS + thread
            place = T.truncdiv(index, per_row), T.truncmod(index, per_row) * 4
            row, column = in_registers(place, "int32")
            with only_if(row < io.m):
                parts = T.alloc_local((split, 4), io.acc_type)
                with T.unroll(split) as part:
                    four = [parts[part, at] for at in range(4)]
                    T.evaluate(T.ptx.ld.global_.v4.b32(*four, self._part(part, row, column)))
                loaded = {**io.epilogue.fetch_columns(column, 4), **self._fetch(row, column)}
                with T.unroll(4) as at, T.unroll(1, split) as part:
                    T.buffer_store(parts, parts[0, at] + parts[part, at], [0, at])
                self._finish([parts[0, at] for at in range(4)], loaded, row, column)

    def _tile(self, thread: Expr, top: Expr, left: Expr) -> Tile:
        io, spec = self._io, self._io.spec

        def x_start(own: Expr) -> Expr:
            row = T.min(top + own, io.m - 1)
            if not spec.sparse:
                return address(io.x, row, 0)
            either = (T.reinterpret("int64", address(x, row, 0)) for x in (io.x, io.lifted))
            return T.reinterpret("handle", T.Select(io.windows == 0, *either))

        def w_start(own: Expr) -> Expr:
            if spec.ggml:
                return self._panel(left, own)
            if not spec.in_blocks:
                last = io.n - 2 + own % 2 if spec.w_parts == 2 else io.n - 1  # of its own tensor
                return io.w_address(T.min(left + own, last), 0)
            nbytes = int(io.w_parts[0].shape[2])
            return block_address(io, io.w_parts, left, own // BLOCK_ROWS, 0, nbytes)

        row_bytes = io.stored_k * DTYPES[spec.x_dtype].itemsize
        if spec.sparse:
            row_bytes = T.Select(io.windows == 0, row_bytes, io.steps * ROW_BYTES)
        return Tile(
            spec, self._config, self._device, thread, x_start, w_start, row_bytes,
            lambda own, step: nearest_scale(io.given["x_scale"], top + own, step),
            lambda own, step: nearest_scale(io.given["w_scale"], (left + own) // BLOCK, step),
            w_steps=io.w_parts[0].shape[1] if spec.ggml else 0,
        )  # fmt: skip

    def _panel(self, left: Expr, own: Expr) -> Expr:
        """The address of ggml's panel for a row of the tile. One past w's end repeats the last."""
        io = self._io

        def in_part(at: int, row: Expr) -> Expr:
            part = io.w_parts[at]
            return part.ptr_to([T.cast(T.min(row // PANEL, part.shape[0] - 1), "int64"), 0, 0, 0])

        if io.spec.w_parts != 2:
            return io.stack.address(left + own, in_part)
        row = left // 2 + own // (2 * BLOCK_ROWS) * BLOCK_ROWS + own % BLOCK_ROWS
        either = (T.reinterpret("int64", in_part(at, row)) for at in range(2))
        return T.reinterpret("handle", T.Select(own // BLOCK_ROWS % 2 == 0, *either))

    def _write(self, mainloop: Mainloop, top: Expr, column: Expr, part: Expr) -> None:
        io = self._io
        count = T.Select(column < io.n, io.m - top, 0)
        if self._config.split_k > 1:
            for row, _, sums in mainloop.own_rows(count, lambda row: None):
                T.evaluate(T.ptx["st.global.v4.b32"](self._part(part, top + row, column), *sums))
            return
        by_column = io.epilogue.fetch_columns(column, 4)
        for row, loaded, sums in mainloop.own_rows(count, lambda i: self._fetch(top + i, column)):
            self._finish(sums, {**by_column, **loaded}, top + row, column)

    def _part(self, part: Expr, row: Expr, column: Expr) -> Expr:
        return address(self._parts, T.cast(part, "int64") * self._io.m + row, column)

    def _fetch(self, row: Expr, column: Expr) -> Loaded:
        """Start loading the epilogue's operands that differ from row to row."""
        epilogue = self._io.epilogue
        by_row = {s.name: [epilogue.fetch(s, row)] for s in epilogue.epilogue.operands(Per.ROW)}
        return by_row | epilogue.fetch_elements(row, column, 4)

    def _finish(self, totals: list[Expr], loaded: Loaded, row: Expr, column: Expr) -> None:
        io = self._io
        to = address(io.y, row, io.epilogue.epilogue.narrowed(column))
        memory.store_values(to, io.epilogue.finish(totals, loaded), io.spec.out_dtype)
