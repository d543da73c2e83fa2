"""The main loop for low-bit weights, whose blocks are already in the order of wgmma's registers."""

from functools import partial

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.weights.lowbit.format import BLOCK_ROWS, THREADS
from tuner.schedules.cuda.ptx.arithmetic import instruction
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig
from tuner.schedules.cuda.sm90.gemm.mainloop import expansion
from tuner.schedules.cuda.sm90.gemm.mainloop.expanding import (
    REGISTERS,
    ExpandingMainloop,
    Expansion,
)
from tuner.schedules.cuda.sm90.gemm.mainloop.packed import PackedMainloop
from tuner.schedules.cuda.sm90.gemm.operands import Operands


@T.meta_class
class LowBitMainloop(PackedMainloop, ExpandingMainloop):
    """A stage has a block for each MMA tile of w, and each half of a block is one batch."""

    def __init__(self, pool: SMEMPool, config: MainloopConfig, io: Operands, threads: int) -> None:
        assert io.spec.low_bit
        self.format = io.spec.low_bit
        self.allocate_x(pool, config, io)
        super().__init__(pool, config, io, self.format.nbytes)

    def expansion(self, mma_tile: Expr, thread: Expr) -> Expansion:
        return partial(self._expanded, mma_tile, thread)

    def _expanded(self, mma_tile: Expr, own: Expr, half: int) -> list[Expr]:
        format, registers = self.format, REGISTERS

        def at(byte: Expr) -> Expr:
            return self.w.ptr_to([self.pipeline.stage, mma_tile, byte])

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
