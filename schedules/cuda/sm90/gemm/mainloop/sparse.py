"""The pipeline of a sparse product. Only wgmma's first operand can be sparse, so that one is w."""

from collections.abc import Callable
from typing import Any

from tvm.script import tirx as T

from tuner.ops.gemm.options import GemmSpec
from tuner.ops.weights.sparse.format import BLOCK_ROWS, block_of
from tuner.schedules.cuda.collective.ordered_barrier import OrderedBarrier
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import sparse_wgmma, tma, wgmma
from tuner.schedules.cuda.ptx.arithmetic import PTX_TYPES
from tuner.schedules.cuda.sm90.gemm.base import traits_for
from tuner.schedules.cuda.sm90.gemm.mainloop import fp4
from tuner.schedules.cuda.sm90.gemm.mainloop.dense import promote


@T.meta_class
class SparseMainloop:
    """As `Stages`. A stage has 128 bytes of each row of x, and a packed block for each slab of w.

    A batch reads its registers while it runs, so there are two sets of them. They hold w's
    positions and, for fp4, its widened values.
    """

    def __init__(self, pool: Any, config: Any, spec: GemmSpec, threads: int) -> None:
        self.spec, self.traits, self.block = spec, traits_for(spec), block_of(spec.x_dtype)
        self.x_rows, self.mma_tiles = config.tile_m, config.tile_n // BLOCK_ROWS
        self.in_registers = self.traits.in_registers
        self.stage_bytes = self.traits.stage_bytes(config.tile_m, config.tile_n)
        self.x = pool.alloc((config.stages, self.x_rows, ROW_BYTES), "uint8", align=1024)
        self.w = pool.alloc((config.stages, self.mma_tiles, self.block.nbytes), "uint8", align=128)
        self.order = OrderedBarrier(2, self.traits.promotes and threads == 256)
        self.x_descriptor, self.w_descriptor = (T.local_scalar("uint64") for _ in range(2))
        self.first_mma_tile = T.local_scalar("int32")
        self.metadata = T.alloc_local((2, 2), "uint32")
        self.values = T.alloc_local((2, 8), "uint32")

    def x_box(self, stage: Any, row: Any = 0) -> Any:
        return self.x.ptr_to([stage, row, 0])

    def _address(self, w: Any, column: Any, mma_tile: int, step: Any, byte: Any = 0) -> Any:
        """A slab past w's end repeats the last one; its results are never stored."""
        blocks = T.cast(T.min(column // BLOCK_ROWS + mma_tile, w.shape[0] - 1), "int64")
        offset = (blocks * w.shape[1] + step) * self.block.nbytes + byte
        return T.reinterpret("handle", T.reinterpret("int64", w.data) + offset)

    def prefetch_w(
        self, w: Any, column: Any, first: Any, steps: Any, multicast: tma.Multicast
    ) -> None:
        nbytes = steps * (self.block.nbytes // multicast.count)
        for mma_tile in range(self.mma_tiles):
            tma.prefetch_bytes(
                self._address(w, column, mma_tile, first, multicast.own * nbytes), nbytes
            )

    def load_w(
        self, pipeline: Any, w: Any, column: Any, step: Any, multicast: tma.Multicast, policy: Any
    ) -> None:
        nbytes = self.block.nbytes // multicast.count
        for mma_tile in range(self.mma_tiles):
            to = self.w.ptr_to([pipeline.stage, mma_tile, multicast.own * nbytes])
            source = self._address(w, column, mma_tile, step, multicast.own * nbytes)
            tma.load_bytes(to, source, nbytes, pipeline.barrier(), multicast.mask, policy)

    @T.inline
    def start(self, first_row: Any) -> None:
        """Consumer: its slabs begin at this row of w's tile."""
        self.first_mma_tile = first_row // BLOCK_ROWS
        wgmma.describe(self.x_descriptor, self.x_box(0))
        if not self.in_registers:
            wgmma.describe_strips(self.w_descriptor, self.w.ptr_to([0, self.first_mma_tile, 0]))
        self.order.start(first_row > 0)

    @T.inline
    def _read(self, into: int, stage: Any, mma_tile: int, thread: Any) -> None:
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
                fp4.four(self.values[into, i], words[0])

    def _issue(self, acc: Any, row: int, read: int, stage: Any, mma_tile: int, add: Any) -> None:
        """Start a slab's two products for a stage, into `sums[row]`, from the set `read`."""
        for half in range(2):
            x = wgmma.advanced(self.x_descriptor, stage * (self.x_rows * ROW_BYTES) + half * 64)
            offset = (
                stage * self.mma_tiles + mma_tile
            ) * self.block.nbytes + half * 2 * BLOCK_ROWS * 16
            w = [wgmma.advanced(self.w_descriptor, offset)]
            if self.in_registers:
                w = [self.values[read, half * 4 + i] for i in range(4)]
            metadata = self.metadata[read, half * (self.block.metadata_bytes > 8)]
            kind = PTX_TYPES[self.spec.x_dtype]
            sparse_wgmma.multiply(acc, row, w, x, metadata, half, kind, True if half else add)

    def multiply(
        self,
        pipeline: Any,
        acc: Any,
        steps: Any,
        thread: Any,
        scales: Any = None,
        issued: Callable[[], None] = lambda: None,
    ) -> None:
        if self.traits.promotes:
            self._promoting(pipeline, acc, steps, thread, scales)
            issued()
        else:
            self._direct(pipeline, acc, steps, thread, issued)

    @T.inline
    def _direct(self, pipeline: Any, acc: Any, steps: Any, thread: Any, issued: Any) -> None:
        """Each slab of each stage is a batch, and they take the two sets of registers in turn."""
        last = T.alloc_local((1,), "int32")
        last[0] = 0
        if acc.shape[0] > 1:
            for step in T.serial(steps, unroll=False):
                self._stage(pipeline, acc, 0, step > 0, last, thread)
            issued()
            wgmma.wait(0)
        else:  # each branch waits, since ptxas serialises every batch if one outlives a branch
            if steps % 2 == 1:
                self._stage(pipeline, acc, 1, False, last, thread)
                wgmma.wait(0)
            if steps // 2 > 0:
                for pair in T.serial(steps // 2, unroll=False):
                    self._stage(pipeline, acc, 0, pair + steps % 2 > 0, last, thread)
                    self._stage(pipeline, acc, 1, True, last, thread)
                wgmma.wait(0)
            issued()
        pipeline.release(last[0], thread)

    def _stage(self, pipeline: Any, acc: Any, read: int, add: Any, last: Any, thread: Any) -> None:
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
    def _promoting(self, pipeline: Any, acc: Any, steps: Any, thread: Any, scales: Any) -> None:
        """Sums move to fp32 after two stages, which is 128 products, or as their scales change."""
        count, run = T.meta_var((int(acc.shape[1]), 2 if scales is None else 1))
        for s in T.unroll(acc.shape[0] * count):
            acc[s // count, s % count] = T.float32(0)
        for _ in T.serial(steps // run, unroll=False):
            self._run(pipeline, acc, run, thread, scales)
        if steps % run == 1:
            self._run(pipeline, acc, 1, thread, scales)

    def _run(self, pipeline: Any, acc: Any, run: int, thread: Any, scales: Any) -> None:
        partial = T.alloc_local((1, int(acc.shape[1])), "float32")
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
                scales.read(stages[0], mma_tile)
            wgmma.wait(0)
            for at in range(run if mma_tile == mma_tiles - 1 else 0):
                pipeline.release(stages[at], thread)
            promote(acc, mma_tile, partial, scales)
