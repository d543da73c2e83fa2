"""The sparse main loop. Only wgmma's first operand can be sparse, so that one is w."""

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.weights.sparse.format import BLOCK_ROWS, block_of
from tuner.schedules.cuda.collective.ordered_barrier import OrderedBarrier
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import sparse_wgmma, wgmma
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig
from tuner.schedules.cuda.sm90.gemm.mainloop import fp4
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Callback, promote
from tuner.schedules.cuda.sm90.gemm.mainloop.block_scales import BlockScales
from tuner.schedules.cuda.sm90.gemm.mainloop.packed import PackedMainloop
from tuner.schedules.cuda.sm90.gemm.operands import Operands


@T.meta_class
class SparseMainloop(PackedMainloop):
    """A stage has 128 bytes of each row of x, and a packed block for each MMA tile of w.

    A wgmma batch reads its registers while it runs, so they are double-buffered. They hold w's 2:4
    metadata and, for fp4, its dequantised values.
    """

    def __init__(self, pool: SMEMPool, config: MainloopConfig, io: Operands, threads: int) -> None:
        self.block = block_of(io.spec.x_dtype)
        self.x = pool.alloc((config.stages, config.tile_m, ROW_BYTES), "uint8", align=1024)
        super().__init__(pool, config, io, self.block.nbytes)
        self.in_registers = self.traits.in_registers
        self.order = OrderedBarrier(2, self.traits.promotes and threads == 256)
        self.x_descriptor, self.w_descriptor = (T.local_scalar("uint64") for _ in range(2))
        self.first_mma_tile = T.local_scalar("int32")
        self.metadata = T.alloc_local((2, 2), "uint32")
        self.values = T.alloc_local((2, 8), "uint32")

    def x_box(self, stage: Expr, row: Expr = 0) -> Expr:
        return self.x.ptr_to([stage, row, 0])

    @T.inline
    def start(self, first_row: Expr) -> None:
        self.first_mma_tile = first_row // BLOCK_ROWS
        wgmma.describe(self.x_descriptor, self.x_box(0))
        if not self.in_registers:
            wgmma.describe_strips(self.w_descriptor, self.w.ptr_to([0, self.first_mma_tile, 0]))
        self.order.start(first_row > 0)

    @T.inline
    def _read(self, into: int, stage: Expr, mma_tile: int, thread: Expr) -> None:
        """Fill a set of registers, in the order that the instruction wants."""
        lane, top, block = T.meta_var((thread % 32, thread // 32 % 4 * 16, self.block))
        at = T.meta_var(lambda byte: self.w.ptr_to([stage, self.first_mma_tile + mma_tile, byte]))
        own = T.meta_var(block.metadata_at + (top + lane // 4) * block.metadata_bytes)
        words = T.alloc_local((2,), "uint32")
        for i in T.unroll(2):
            if block.metadata_bytes == 8:  # four windows of its row, and of the row eight below
                T.ptx.ld.shared.b16(words[i], at(own + i * 64 + lane % 4 * 2))
            else:  # eight windows of one of those rows, for each instruction
                word = T.meta_var(own + lane % 2 * 128 + i * 8 + lane // 2 % 2 * 4)
                T.ptx.ld.shared.b32(self.metadata[into, i], at(word))
        if block.metadata_bytes == 8:
            T.ptx.prmt.b32(self.metadata[into, 0], words[0], words[1], T.uint32(0x5410))
        if self.in_registers:
            for i in T.unroll(8):
                row = T.meta_var(i // 2 * BLOCK_ROWS + top + i % 2 * 8 + lane // 4)
                T.ptx.ld.shared.b16(words[0], at(row * 8 + lane % 4 * 2))
                fp4.four_to_int8(self.values[into, i], words[0])

    def _issue(
        self, acc: Buffer, row: int, read: int, stage: Expr, mma_tile: int, add: Expr
    ) -> None:
        """Issue an MMA tile's two products into `acc[row]`, from the register set `read`."""
        block = (stage * self.mma_tiles + mma_tile) * self.block.nbytes
        for half in range(2):
            x = wgmma.advanced(self.x_descriptor, stage * (self.x_rows * ROW_BYTES) + half * 64)
            w = [wgmma.advanced(self.w_descriptor, block + half * 2 * BLOCK_ROWS * 16)]
            if self.in_registers:
                w = [self.values[read, half * 4 + i] for i in range(4)]
            metadata = self.metadata[read, half * (self.block.metadata_bytes > 8)]
            sparse_wgmma.multiply(acc, row, w, x, metadata, half, self.ptx_type, half > 0 or add)

    @T.inline
    def _accumulating(self, acc: Buffer, steps: Expr, thread: Expr, issued: Callback) -> None:
        """Each MMA tile of each stage is a batch, and batches alternate between register sets."""
        last = T.alloc_local((1,), "int32")
        last[0] = 0
        if acc.shape[0] > 1:
            for step in T.serial(steps, unroll=False):
                self._stage(acc, 0, step > 0, last, thread)
            issued()
            wgmma.wait(0)
        else:  # each branch waits, since ptxas serialises every batch if one outlives a branch
            if steps % 2 == 1:
                self._stage(acc, 1, False, last, thread)
                wgmma.wait(0)
            if steps // 2 > 0:
                for pair in T.serial(steps // 2, unroll=False):
                    self._stage(acc, 0, pair + steps % 2 > 0, last, thread)
                    self._stage(acc, 1, True, last, thread)
                wgmma.wait(0)
            issued()
        self.pipeline.release(last[0], thread)

    def _stage(self, acc: Buffer, read: int, add: Expr, last: Buffer, thread: Expr) -> None:
        pipeline = self.pipeline

        @T.inline
        def batch(mma_tile: int) -> None:
            self._read((read + mma_tile) % 2, pipeline.stage, mma_tile, thread)
            wgmma.begin()
            self._issue(acc, mma_tile, (read + mma_tile) % 2, pipeline.stage, mma_tile, add)
            wgmma.commit()
            wgmma.wait(1)
            if mma_tile == 0:
                if add:
                    pipeline.release(last[0], thread)
                last[0] = pipeline.stage

        pipeline.wait_full()
        for mma_tile in range(int(acc.shape[0])):
            batch(mma_tile)
        pipeline.advance()

    @T.inline
    def _promoting(
        self, acc: Buffer, steps: Expr, thread: Expr, scales: BlockScales | None
    ) -> None:
        """Promote after two stages, which is 128 products, or whenever the scales change."""
        run = T.meta_var(2 if scales is None else 1)
        for _ in T.serial(steps // run, unroll=False):
            self._run(acc, run, thread, scales)
        if steps % run == 1:
            self._run(acc, 1, thread, scales)

    def _run(self, acc: Buffer, run: int, thread: Expr, scales: BlockScales | None) -> None:
        partial, pipeline = T.alloc_local((1, int(acc.shape[1])), "float32"), self.pipeline
        stages, mma_tiles = T.alloc_local((run,), "int32"), int(acc.shape[0])
        for at in range(run):
            pipeline.wait_full()
            T.buffer_store(stages, pipeline.stage, [at])
            pipeline.advance()
        for mma_tile in range(mma_tiles):
            for at in range(run):
                self._read(at, stages[at], mma_tile, thread)
            self.order.wait(thread)
            wgmma.begin()
            for at in range(run):
                self._issue(partial, 0, at, stages[at], mma_tile, at > 0)
            wgmma.commit()
            self.order.arrive(thread)
            if scales is not None:
                scales.read(stages[0], 0, mma_tile)
            wgmma.wait(0)
            for at in range(run if mma_tile == mma_tiles - 1 else 0):
                pipeline.release(stages[at], thread)
            promote(acc, mma_tile, partial, scales)
