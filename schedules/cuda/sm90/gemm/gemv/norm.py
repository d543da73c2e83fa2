"""An RMS norm inside the GEMV, whose every block reads all of x anyway.

x is multiplied by its gain in registers, and a row's one factor is applied to its sums.
"""

import operator
from collections.abc import Sequence

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.ptx.arithmetic import instruction
from tuner.schedules.cuda.ptx.shuffles import warp_reduce
from tuner.schedules.cuda.sm90.gemm.gemv.config import GemvConfig
from tuner.schedules.cuda.sm90.gemm.operands import Operands


@T.meta_class
class GemvNorm:
    """Four lanes share each row of x, which is in bf16."""

    def __init__(self, io: Operands, config: GemvConfig, pool: SMEMPool) -> None:
        assert io.spec.norm
        self.io, self.config, (self.eps, self.plus_one) = io, config, io.spec.norm
        self.gains = T.alloc_local((config.loads, 4), "uint32")
        self.squares = T.alloc_local((config.tile_m // 8,), "float32")
        self.partial = pool.alloc((config.tile_m, config.warps), "float32", align=16)

    def address(self, row: Expr, k: Expr) -> Expr:
        return self.io.gain.ptr_to([k])

    @T.inline
    def start(self) -> None:
        for group in T.unroll(self.config.tile_m // 8):
            self.squares[group] = T.float32(0)

    def apply(self, xs: Buffer) -> None:
        """Add up the squares of the values that were loaded, and then multiply each by its gain."""
        loads = self.config.loads
        with T.unroll(xs.shape[0]) as at, T.unroll(4) as i:
            pair, gains = xs[at, i], self.gains[at % loads, i]
            for bits in (pair << T.uint32(16), pair & T.uint32(0xFFFF0000)):
                value = T.reinterpret("float32", bits)
                T.buffer_store(
                    self.squares, self.squares[at // loads] + value * value, [at // loads]
                )
            addend = pair if self.plus_one else T.uint32(0x80008000)  # -0 changes no product
            product = instruction("fma.rn.bf16x2", pair, gains, addend, dtype="uint32")
            T.buffer_store(xs, product, [at, i])

    @T.inline
    def publish(self, warp: Expr, lane: Expr) -> None:
        """The block must then meet at a barrier."""
        warp_reduce(self.squares, 4, operator.add)
        if lane % 4 == 0:
            for group in T.unroll(self.config.tile_m // 8):
                self.partial[group * 8 + lane // 4, warp] = self.squares[group]

    def scaled(self, totals: Sequence[Expr], row: Expr) -> list[Expr]:
        squares = sum(self.partial[row, warp] for warp in range(self.config.warps))
        mean = instruction("div.full.f32", squares, T.cast(self.io.stored_k, "float32"))
        factor = instruction("rsqrt.approx.f32", mean + T.float32(self.eps))
        return [total * factor for total in totals]
