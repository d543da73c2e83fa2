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
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Callback, Mainloop, Share
from tuner.schedules.cuda.sm90.gemm.operands import Operands

# A thread's registers of w in a batch. Register r has the thread's row `r % 2`, and two of the
# eight columns from `r // 2 * 8`.
REGISTERS = 4 * wgmma.STEPS

Expansion = Callable[[int], list[Expr]]  # a batch's number -> its registers


class ExpandingMainloop(Mainloop):
    """A stage has a box of 128 bytes of each row of x for each of its wgmma batches.

    A batch reads its registers while it runs, so the next one has others.
    With smaller batches that take turns in fewer registers, ptxas serialises them all.
    """

    def allocate_x(self, pool: SMEMPool, config: MainloopConfig, io: Operands) -> None:
        self.parts = io.traits.parts(config.tile_m)
        self.batches = io.stride // BATCH_COLUMNS // self.parts
        shape = config.stages, self.batches, config.tile_m, ROW_BYTES
        self.x = pool.alloc(shape, "uint8", align=1024)
        self.x_descriptor, self.first_mma_tile = T.local_scalar("uint64"), T.local_scalar("int32")

    @abstractmethod
    def expansion(self, mma_tile: Expr, thread: Expr) -> Expansion:
        """For an MMA tile of the current k-tile, and one of its warpgroup's threads."""

    def x_box(self, stage: Expr, row: Expr = 0, batch: int = 0) -> Expr:
        return self.x.ptr_to([stage, batch, row, 0])

    def load_x(self, x: Share, step: Expr, part: int = 0) -> None:
        row = x.multicast.own * (self.x_rows // x.multicast.count)
        for batch in range(self.batches):
            box = self.x_box(self.pipeline.stage, row, batch)
            at = x.first + row, step * self.stride + (part * self.batches + batch) * BATCH_COLUMNS
            tma.load(box, x.source, at, self.pipeline.barrier(), x.multicast.mask)

    @T.inline
    def start(self, first_row: Expr) -> None:
        self.first_mma_tile = first_row // wgmma.ROWS
        wgmma.describe(self.x_descriptor, self.x_box(0))

    def multiply_tile(self, acc: Buffer, step: Expr, previous: Expr, thread: Expr) -> None:
        """The `previous` stage is free once the next one's first batch is alone in flight."""
        tiles, pipeline = range(int(acc.shape[0])), self.pipeline
        expansions = [self.expansion(self.first_mma_tile + own, thread % 128) for own in tiles]
        for batch in range(self.parts * self.batches):
            if (within := batch % self.batches) == 0:
                pipeline.wait_full()
                start = pipeline.stage * (self.batches * self.x_rows * ROW_BYTES)
                (stage,) = in_registers([wgmma.advanced(self.x_descriptor, start)], "uint64")
            box = wgmma.advanced(stage, within * self.x_rows * ROW_BYTES)
            self._issue(acc, [expand(batch) for expand in expansions], box, batch > 0 or step > 0)
            if within == 0:  # with a branch on the step, ptxas would serialise four batches
                has_none = 0 if batch else opaque(T.cast(step == 0, "int32"))
                pipeline.release(previous, thread, has_none)
            if within == self.batches - 1:
                T.buffer_store(previous.source, pipeline.stage, [0])
                pipeline.advance()

    def _issue(self, acc: Buffer, expanded: list[list[Expr]], box: Expr, add: Expr) -> None:
        wgmma.begin()
        for at in range(wgmma.STEPS):
            x = wgmma.advanced(box, at * wgmma.STEP_BYTES)
            for mma_tile, values in enumerate(expanded):
                w = values[4 * at : 4 * at + 4]
                wgmma.multiply_registers(acc, mma_tile, w, x, self.ptx_type, at > 0 or add)
        wgmma.commit()
        wgmma.wait(1)

    def _accumulating(self, acc: Buffer, steps: Expr, thread: Expr, issued: Callback) -> None:
        (previous,) = in_registers([0], "int32")
        with T.serial(steps, unroll=False) as step:
            self.multiply_tile(acc, step, previous, thread)
        issued()
        wgmma.wait(0)
        self.pipeline.release(previous, thread)
