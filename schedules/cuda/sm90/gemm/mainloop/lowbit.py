"""The main loop for low-bit weights, whose blocks are already in the order of wgmma's registers."""

import math
from functools import cache, partial

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.weights.lowbit.format import BLOCK_ROWS, THREADS
from tuner.schedules.cuda.ptx.arithmetic import instruction
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig, w_factor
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
        self.format, self.power = io.spec.low_bit, int(math.log2(w_factor(io.spec)))
        self.allocate_x(pool, config, io)
        super().__init__(pool, config, io, self.format.nbytes)

    def expansion(self, mma_tile: Expr, thread: Expr) -> Expansion:
        format, vectors = self.format, REGISTERS // self.format.per_word // 4
        expand = expansion.expand_shrunk if self.power else partial(expansion.expand, format=format)

        def at(byte: Expr) -> Expr:
            return self.w.ptr_to([self.pipeline.stage, mma_tile, byte])

        def of_two_rows(first: int, size: int, group: int) -> Expr:
            place = at(first + (group * BLOCK_ROWS + thread // 4 * 2) * size)
            return instruction(f"ld.shared.b{16 * size}", place, dtype="uint32")

        @cache
        def numbers(group: int) -> list[tuple[Expr, Expr]]:
            """What each of the thread's two rows is expanded with."""
            has_factor = format.codes == "nvfp4"
            factor = instruction("ld.shared.f32", at(format.factor_at)) if has_factor else None
            stored = of_two_rows(format.scales_at, format.scale_bytes, group)
            scales = [expansion.scale_of(stored, row, factor, format) for row in range(2)]
            if self.power:
                return [expansion.shrinking(own, row, self.power) for row, own in enumerate(scales)]
            zeros = of_two_rows(format.zeros_at, 1, group) if format.zero_points else None
            return [(own, expansion.zero_of(zeros, row, format)) for row, own in enumerate(scales)]

        def expanded(half: int) -> list[Expr]:
            words, values = (T.alloc_local((size,), "uint32") for size in (4 * vectors, REGISTERS))
            for vector in range(vectors):
                place = at(((half * vectors + vector) * THREADS + thread) * 16)
                T.evaluate(
                    T.ptx.ld.shared.v4.b32(*[words[4 * vector + i] for i in range(4)], place)
                )
            for register in range(REGISTERS):
                word, place = divmod(register, format.per_word)
                own = numbers((half * REGISTERS + register) * 4 // format.group_size)[register % 2]
                expand(values[register], words[word], place * format.bits, *own)
            return [values[register] for register in range(REGISTERS)]

        return expanded
