"""The pipeline of a sparse product. Only wgmma's first operand can be sparse, so that one is w."""

from collections.abc import Callable
from typing import Any

from tvm.script import tirx as T

from tuner.ops.gemm.options import GemmSpec
from tuner.ops.weights.sparse.format import BLOCK_ROWS, block_of
from tuner.schedules.cuda.collective.pipeline import Turns
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import sparse_wgmma, tma, wgmma
from tuner.schedules.cuda.ptx.arithmetic import PTX_TYPES
from tuner.schedules.cuda.sm90.gemm.base import pipeline_for
from tuner.schedules.cuda.sm90.gemm.mainloop import fp4
from tuner.schedules.cuda.sm90.gemm.mainloop.dense import promote


@T.meta_class
class SparseStages:
    """As `Stages`. A stage has 128 bytes of each row of x, and a packed block for each slab of w.

    A batch reads its registers while it runs, so there are two sets of them. They hold w's
    positions and, for fp4, its widened values.
    """

    def __init__(self, pool: Any, config: Any, spec: GemmSpec, threads: int) -> None:
        self.spec, self.pipeline, self.block = spec, pipeline_for(spec), block_of(spec.dtype)
        self.x_rows, self.slabs = config.tile_m, config.tile_n // BLOCK_ROWS
        self.in_registers = self.pipeline.in_registers
        self.stage_bytes = self.pipeline.stage_bytes(config.tile_m, config.tile_n)
        self.x = pool.alloc((config.stages, self.x_rows, ROW_BYTES), "uint8", align=1024)
        self.w = pool.alloc((config.stages, self.slabs, self.block.nbytes), "uint8", align=128)
        self.turns = Turns(self.pipeline.promotes and threads == 256)
        self.x_descriptor, self.w_descriptor = (T.local_scalar("uint64") for _ in range(2))
        self.first_slab = T.local_scalar("int32")
        self.positions = T.alloc_local((2, 2), "uint32")
        self.values = T.alloc_local((2, 8), "uint32")

    def x_box(self, stage: Any, row: Any = 0) -> Any:
        return self.x.ptr_to([stage, row, 0])

    def _address(self, w: Any, column: Any, slab: int, step: Any, byte: Any = 0) -> Any:
        """A slab past w's end repeats the last one; its results are never stored."""
        blocks = T.cast(T.min(column // BLOCK_ROWS + slab, w.shape[0] - 1), "int64")
        offset = (blocks * w.shape[1] + step) * self.block.nbytes + byte
        return T.reinterpret("handle", T.reinterpret("int64", w.data) + offset)

    def prefetch_w(self, w: Any, column: Any, first: Any, steps: Any, share: tma.Share) -> None:
        nbytes = steps * (self.block.nbytes // share.count)
        for slab in range(self.slabs):
            tma.prefetch_bytes(self._address(w, column, slab, first, share.own * nbytes), nbytes)

    def load_w(
        self, ring: Any, w: Any, column: Any, step: Any, share: tma.Share, policy: Any
    ) -> None:
        nbytes = self.block.nbytes // share.count
        for slab in range(self.slabs):
            to = self.w.ptr_to([ring.stage, slab, share.own * nbytes])
            source = self._address(w, column, slab, step, share.own * nbytes)
            tma.load_bytes(to, source, nbytes, ring.barrier(), share.mask, policy)

    @T.inline
    def start(self, first_row: Any) -> None:
        """Consumer: its slabs begin at this row of w's tile."""
        self.first_slab = first_row // BLOCK_ROWS
        wgmma.describe(self.x_descriptor, self.x_box(0))
        if not self.in_registers:
            wgmma.describe_strips(self.w_descriptor, self.w.ptr_to([0, self.first_slab, 0]))
        self.turns.start(first_row > 0)

    @T.inline
    def _read(self, into: int, stage: Any, slab: int, thread: Any) -> None:
        """Fill a set of registers, in the order that the instruction wants."""
        lane, top, block = T.meta_var((thread % 32, thread // 32 % 4 * 16, self.block))
        at = T.meta_var(lambda byte: self.w.ptr_to([stage, self.first_slab + slab, byte]))
        own = T.meta_var(block.positions_at + (top + lane // 4) * block.position_bytes)
        words = T.alloc_local((2,), "uint32")
        for i in T.unroll(2):
            if block.position_bytes == 8:  # four windows of its row, and of the row eight below
                T.ptx.ld.shared.b16(words[i], at(own + i * 64 + lane % 4 * 2))
            else:  # eight windows of one of those rows, for each instruction
                word = T.meta_var(own + lane % 2 * 128 + i * 8 + lane // 2 % 2 * 4)
                T.ptx.ld.shared.b32(self.positions[into, i], at(word))
        if block.position_bytes == 8:
            T.ptx.prmt.b32(self.positions[into, 0], words[0], words[1], T.uint32(0x5410))
        if self.in_registers:
            for i in T.unroll(8):
                row = T.meta_var(i // 2 * BLOCK_ROWS + top + i % 2 * 8 + lane // 4)
                T.ptx.ld.shared.b16(words[0], at(row * 8 + lane % 4 * 2))
                fp4.four(self.values[into, i], words[0])

    def _issue(self, sums: Any, row: int, read: int, stage: Any, slab: int, add: Any) -> None:
        """Start a slab's two products for a stage, into `sums[row]`, from the set `read`."""
        for half in range(2):
            x = wgmma.advanced(self.x_descriptor, stage * (self.x_rows * ROW_BYTES) + half * 64)
            offset = (stage * self.slabs + slab) * self.block.nbytes + half * 2 * BLOCK_ROWS * 16
            w = [wgmma.advanced(self.w_descriptor, offset)]
            if self.in_registers:
                w = [self.values[read, half * 4 + i] for i in range(4)]
            positions = self.positions[read, half * (self.block.position_bytes > 8)]
            kind = PTX_TYPES[self.spec.dtype]
            sparse_wgmma.multiply(sums, row, w, x, positions, half, kind, True if half else add)

    def multiply(
        self,
        ring: Any,
        sums: Any,
        steps: Any,
        thread: Any,
        scales: Any = None,
        issued: Callable[[], None] = lambda: None,
    ) -> None:
        if self.pipeline.promotes:
            self._promoting(ring, sums, steps, thread, scales)
            issued()
        else:
            self._direct(ring, sums, steps, thread, issued)

    @T.inline
    def _direct(self, ring: Any, sums: Any, steps: Any, thread: Any, issued: Any) -> None:
        """Each slab of each stage is a batch, and they take the two sets of registers in turn."""
        last = T.alloc_local((1,), "int32")
        last[0] = 0
        if sums.shape[0] > 1:
            for step in T.serial(steps, unroll=False):
                self._stage(ring, sums, 0, step > 0, last, thread)
            issued()
            wgmma.wait(0)
        else:  # each branch waits, since ptxas serialises every batch if one outlives a branch
            if steps % 2 == 1:
                self._stage(ring, sums, 1, False, last, thread)
                wgmma.wait(0)
            if steps // 2 > 0:
                for pair in T.serial(steps // 2, unroll=False):
                    self._stage(ring, sums, 0, pair + steps % 2 > 0, last, thread)
                    self._stage(ring, sums, 1, True, last, thread)
                wgmma.wait(0)
            issued()
        ring.release(last[0], thread)

    def _stage(self, ring: Any, sums: Any, read: int, add: Any, last: Any, thread: Any) -> None:
        @T.inline
        def batch(slab: int) -> None:
            self._read((read + slab) % 2, ring.stage, slab, thread)
            wgmma.begin()
            self._issue(sums, slab, (read + slab) % 2, ring.stage, slab, add)
            wgmma.commit()
            wgmma.wait(1)
            if slab == 0:
                if add:
                    ring.release(last[0], thread)
                last[0] = ring.stage

        ring.wait_full()
        for slab in range(int(sums.shape[0])):
            batch(slab)
        ring.advance()

    @T.inline
    def _promoting(self, ring: Any, sums: Any, steps: Any, thread: Any, scales: Any) -> None:
        """Sums move to fp32 after two stages, which is 128 products, or as their scales change."""
        count, run = T.meta_var((int(sums.shape[1]), 2 if scales is None else 1))
        for s in T.unroll(sums.shape[0] * count):
            sums[s // count, s % count] = T.float32(0)
        for _ in T.serial(steps // run, unroll=False):
            self._run(ring, sums, run, thread, scales)
        if steps % run == 1:
            self._run(ring, sums, 1, thread, scales)

    def _run(self, ring: Any, sums: Any, run: int, thread: Any, scales: Any) -> None:
        partial = T.alloc_local((1, int(sums.shape[1])), "float32")
        stages, slabs = T.alloc_local((run,), "int32"), int(sums.shape[0])
        for at in range(run):
            ring.wait_full()
            T.buffer_store(stages, ring.stage, [at])
            ring.advance()
        for slab in range(slabs):
            for at in range(run):
                self._read(at, stages[at], slab, thread)
            self.turns.take(thread)
            wgmma.begin()
            for at in range(run):
                self._issue(partial, 0, at, stages[at], slab, at > 0)
            wgmma.commit()
            self.turns.give(thread)
            if scales is not None:
                scales.read(stages[0], slab)
            wgmma.wait(0)
            for at in range(run if slab == slabs - 1 else 0):
                ring.release(stages[at], thread)
            promote(sums, slab, partial, scales)
