"""The low-bit main loop. Only wgmma's first operand can come from registers, so that one is w."""

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.weights.lowbit.format import BLOCK_ROWS, THREADS
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import tma, wgmma
from tuner.schedules.cuda.ptx.arithmetic import instruction
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig
from tuner.schedules.cuda.sm90.gemm.mainloop import expansion
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Callback
from tuner.schedules.cuda.sm90.gemm.mainloop.packed import PackedMainloop
from tuner.schedules.cuda.sm90.gemm.operands import Operands

_PARTS, _HALF_COLUMNS = ROW_BYTES // wgmma.STEP_BYTES, ROW_BYTES // 2


@T.meta_class
class LowBitMainloop(PackedMainloop):
    """A stage has two halves of 128 bytes of each row of x, and a block for each MMA tile of w.

    A half is one wgmma batch. It reads its registers while it runs, so each half has its own.
    With smaller batches that take turns in fewer registers, ptxas serialises them all.
    """

    def __init__(self, pool: SMEMPool, config: MainloopConfig, io: Operands, threads: int) -> None:
        assert io.spec.low_bit
        self.format, self.x_rows = io.spec.low_bit, config.tile_m
        self.x = pool.alloc((config.stages, 2, self.x_rows, ROW_BYTES), "uint8", align=1024)
        super().__init__(pool, config, io, self.format.nbytes)
        self.x_descriptor, self.first_mma_tile = T.local_scalar("uint64"), T.local_scalar("int32")

    def x_box(self, stage: Expr, row: Expr = 0, half: int = 0) -> Expr:
        return self.x.ptr_to([stage, half, row, 0])

    def load_x(self, x_map: Expr, first: Expr, row: Expr, step: Expr, mask: Expr | None) -> None:
        for half in range(2):
            box = self.x_box(self.pipeline.stage, row, half)
            at = first + row, step * self.stride + half * _HALF_COLUMNS
            tma.load(box, x_map, at, self.pipeline.barrier(), mask)

    @T.inline
    def start(self, first_row: Expr) -> None:
        self.first_mma_tile = first_row // BLOCK_ROWS
        wgmma.describe(self.x_descriptor, self.x_box(0))

    def _expanded(self, mma_tile: int, half: int, thread: Expr) -> list[Expr]:
        format, own, registers = self.format, thread % THREADS, 4 * _PARTS

        def at(byte: Expr) -> Expr:
            return self.w.ptr_to([self.pipeline.stage, self.first_mma_tile + mma_tile, byte])

        def of_two_rows(first: int, size: int, group: int) -> Expr:
            place = at(first + (group * BLOCK_ROWS + own // 4 * 2) * size)
            return instruction(f"ld.shared.b{16 * size}", place, dtype="uint32")

        vectors = registers // format.per_word // 4
        words, values = (T.alloc_local((size,), "uint32") for size in (4 * vectors, registers))
        for vector in range(vectors):
            place = at(((half * vectors + vector) * THREADS + own) * 16)
            T.evaluate(T.ptx.ld.shared.v4.b32(*[words[4 * vector + i] for i in range(4)], place))
        has_factor = format.codes == "nvfp4"
        factor = instruction("ld.shared.f32", at(format.factor_at)) if has_factor else None
        count = min(format.group_size // 4, registers)  # that have one group's values
        for first in range(0, registers, count):
            group = (half * registers + first) * 4 // format.group_size
            scales = of_two_rows(format.scales_at, format.scale_bytes, group)
            zeros = of_two_rows(format.zeros_at, 1, group) if format.zero_points else None
            row_scales = [expansion.scale_of(scales, row, factor, format) for row in range(2)]
            row_zeros = [expansion.zero_of(zeros, row, format) for row in range(2)]
            for register in range(first, first + count):
                word, place = divmod(register, format.per_word)
                bit, row = place * format.bits, register % 2
                numbers = row_scales[row], row_zeros[row]
                expansion.expand(values[register], words[word], bit, *numbers, format)
        return [values[register] for register in range(registers)]

    def _batch(self, acc: Buffer, half: int, add: Expr, thread: Expr) -> None:
        tile = (self.pipeline.stage * 2 + half) * (self.x_rows * ROW_BYTES)
        expanded = [self._expanded(own, half, thread) for own in range(int(acc.shape[0]))]
        wgmma.begin()
        for part in range(_PARTS):
            x = wgmma.advanced(self.x_descriptor, tile + part * wgmma.STEP_BYTES)
            for mma_tile, values in enumerate(expanded):
                w = values[4 * part : 4 * part + 4]
                wgmma.multiply_registers(acc, mma_tile, w, x, self.ptx_type, part > 0 or add)
        wgmma.commit()

    @T.inline
    def _accumulating(self, acc: Buffer, steps: Expr, thread: Expr, issued: Callback) -> None:
        previous: T.int32 = 0
        for step in T.serial(steps, unroll=False):
            self.pipeline.wait_full()
            self._batch(acc, 0, step > 0, thread)
            wgmma.wait(1)
            if step > 0:
                self.pipeline.release(previous, thread)
            self._batch(acc, 1, True, thread)
            wgmma.wait(1)
            previous = self.pipeline.stage
            self.pipeline.advance()
        issued()
        wgmma.wait(0)
        self.pipeline.release(previous, thread)
