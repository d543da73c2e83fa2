"""The main loop for a w that is expanded in registers. Only wgmma's first operand can be there."""

from abc import abstractmethod
from collections.abc import Callable

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import tma, wgmma
from tuner.schedules.cuda.ptx.arithmetic import in_registers, opaque
from tuner.schedules.cuda.sm90.gemm.base import BATCH_COLUMNS, MainloopConfig
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Callback, Mainloop
from tuner.schedules.cuda.sm90.gemm.operands import Operands

_PARTS = ROW_BYTES // wgmma.STEP_BYTES
# A thread's registers of w in a batch. Register r has the thread's row `r % 2`, and two of the
# eight columns from `r // 2 * 8`.
REGISTERS = 4 * _PARTS

Expansion = Callable[[int], list[Expr]]  # a batch's number -> its registers


class ExpandingMainloop(Mainloop):
    """A stage has a box of 128 bytes of each row of x for each of its wgmma batches.

    A batch reads its registers while it runs, so the next one has others.
    With smaller batches that take turns in fewer registers, ptxas serialises them all.
    """

    def allocate_x(self, pool: SMEMPool, config: MainloopConfig, io: Operands) -> None:
        self.batches, self.x_rows = io.stride // BATCH_COLUMNS, config.tile_m
        shape = config.stages, self.batches, self.x_rows, ROW_BYTES
        self.x = pool.alloc(shape, "uint8", align=1024)
        self.x_descriptor, self.first_mma_tile = T.local_scalar("uint64"), T.local_scalar("int32")

    @abstractmethod
    def expansion(self, mma_tile: Expr, thread: Expr) -> Expansion:
        """For an MMA tile of the current stage, and one of its warpgroup's threads."""

    def x_box(self, stage: Expr, row: Expr = 0, batch: int = 0) -> Expr:
        return self.x.ptr_to([stage, batch, row, 0])

    def load_x(self, x_map: Expr, first: Expr, row: Expr, step: Expr, mask: Expr | None) -> None:
        for batch in range(self.batches):
            box = self.x_box(self.pipeline.stage, row, batch)
            at = first + row, step * self.stride + batch * BATCH_COLUMNS
            tma.load(box, x_map, at, self.pipeline.barrier(), mask)

    @T.inline
    def start(self, first_row: Expr) -> None:
        self.first_mma_tile = first_row // wgmma.ROWS
        wgmma.describe(self.x_descriptor, self.x_box(0))

    def _multiply_stage(self, acc: Buffer, step: Expr, previous: Expr, thread: Expr) -> None:
        """The `previous` stage is free once this one's first batch is alone in flight."""
        tiles = range(int(acc.shape[0]))
        expansions = [self.expansion(self.first_mma_tile + own, thread % 128) for own in tiles]
        box = self.x_rows * ROW_BYTES
        stage = wgmma.advanced(self.x_descriptor, self.pipeline.stage * (self.batches * box))
        (first,) = in_registers([stage], "uint64")
        for batch in range(self.batches):
            expanded = [expand(batch) for expand in expansions]
            wgmma.begin()
            for part in range(_PARTS):
                x = wgmma.advanced(first, batch * box + part * wgmma.STEP_BYTES)
                for mma_tile, values in enumerate(expanded):
                    w, adds = values[4 * part : 4 * part + 4], batch + part > 0 or step > 0
                    wgmma.multiply_registers(acc, mma_tile, w, x, self.ptx_type, adds)
            wgmma.commit()
            wgmma.wait(1)
            if batch == 0:  # with a branch on the step, ptxas would serialise four batches
                self.pipeline.release(previous, thread, opaque(T.cast(step == 0, "int32")))

    @T.inline
    def _accumulating(self, acc: Buffer, steps: Expr, thread: Expr, issued: Callback) -> None:
        previous: T.int32 = 0
        for step in T.serial(steps, unroll=False):
            self.pipeline.wait_full()
            self._multiply_stage(acc, step, previous, thread)
            previous = self.pipeline.stage
            self.pipeline.advance()
        issued()
        wgmma.wait(0)
        self.pipeline.release(previous, thread)
