"""The warps that fill the parts of a stage which TMA cannot: scales, and gathered rows of x."""

from collections.abc import Sequence

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx.arithmetic import in_registers, instruction
from tuner.schedules.cuda.ptx.memory import address, shared_address
from tuner.schedules.cuda.sm90.experts.mainloops import ExpertScales
from tuner.schedules.cuda.sm90.experts.operands import Product
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Mainloop
from tuner.schedules.generic.lowering.machine import only_if


class Copier:
    """One of so many `threads`. Rows past a group's end are skipped, since none is stored."""

    def __init__(
        self, product: Product, mainloop: Mainloop, scales: ExpertScales | None, threads: int,
        thread: Expr,
    ) -> None:  # fmt: skip
        self.product, self.mainloop, self.scales = product, mainloop, scales
        self.threads, self.thread, self.each = threads, thread, 128 // product.x.dtype.bits

    def copy(self, row: Expr, end: Expr, w: tuple[Expr, Sequence[Expr]], steps: Expr) -> None:
        """Fill all the stages of the tile that starts at this row."""
        product, pipeline, scales = self.product, self.mainloop.pipeline, self.scales
        (count,) = in_registers([T.min(end - row, self.mainloop.x_rows)], "int32")
        scaled = self._rows(row + self.thread, self.threads) if scales else {}
        vectors = product.x.shape[1] // self.each  # in a row of x, which is contiguous
        gathered = (
            self._rows(row + self.thread // 8, self.threads // 8, vectors) if product.tokens else {}
        )
        with T.serial(steps, unroll=False) as step:
            pipeline.wait_empty()
            if gathered:
                self._gather(gathered, count - self.thread // 8, step)
            if scales:
                for at, source in scaled.items():
                    with only_if(at + self.thread < count):
                        scales.copy_x(pipeline.stage, at + self.thread, product, source, step)
                with only_if(self.thread < 32):
                    scales.copy_w(pipeline.stage, product, w, step)
            T.evaluate(T.ptx.cp.async_.mbarrier.arrive.noinc.shared.b64(pipeline.barrier()))
            pipeline.advance()

    def _rows(self, first: Expr, step: int, factor: Expr = 1) -> dict[int, Expr]:
        """Some multiples of the thread's rows of x, by their distances from its first."""
        distances = range(0, self.mainloop.x_rows, step)
        rows = in_registers([self.product.x_row(first + at) * factor for at in distances], "int32")
        return dict(zip(distances, rows, strict=True))

    def _gather(self, offsets: dict[int, Expr], count: Expr, step: Expr) -> None:
        """Eight lanes copy 128 bytes of a row, under TMA's swizzle, and zeros past its end.

        `offsets` count 16 bytes, so that a copy takes few instructions and keeps up with wgmma.
        """
        x, mainloop, row, part = self.product.x, self.mainloop, self.thread // 8, self.thread % 8
        start, k = shared_address(mainloop.x_box(mainloop.pipeline.stage, row)), x.shape[1]
        places = [start + T.cast((part ^ (row + at) % 8) * 16, "uint32") for at in (0, 4)]
        places, (count,) = in_registers(places, "uint32"), in_registers([count], "int32")
        for box in range(mainloop.traits.loaded_bytes // ROW_BYTES):
            column = step * mainloop.stride + (box * 8 + part) * self.each
            size = T.Select(column < k, T.uint32(16), T.uint32(0))
            first = T.reinterpret("int64", address(x, 0, T.min(column, k - self.each)))
            for at, offset in offsets.items():
                to = places[at // 4 % 2] + T.uint32((box * mainloop.x_rows + at) * ROW_BYTES)
                source = instruction("mad.wide.s32", offset, 16, first, dtype="int64")
                arguments = to, T.reinterpret("handle", source), 16, size
                T.evaluate(T.ptx["cp.async.cg.shared.global"](*arguments, pred=at < count))
