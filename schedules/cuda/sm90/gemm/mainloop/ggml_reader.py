"""A warp's reads of one of ggml's panels in shared memory, into an MMA's first operand."""

from functools import cache, partial

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.gemm.options import GemmSpec
from tuner.ops.weights.ggml.formats import PANEL
from tuner.schedules.cuda.ptx.arithmetic import PTX_TYPES, instruction, opaque
from tuner.schedules.cuda.sm90.gemm.base import w_factor
from tuner.schedules.cuda.sm90.gemm.mainloop.ggml_expansion import Row

_A_AND_B_XOR_C = 0x6A


def _merged(bits: Expr, mask: int, others: Expr) -> Expr:
    return instruction("lop3.b32", bits, mask, others, _A_AND_B_XOR_C, dtype="int32")


def _permuted(low: int, high: Expr, selectors: int) -> Expr:
    return instruction("prmt.b32", T.int32(low), high, T.int32(selectors), dtype="int32")


class PanelReader:
    """It loads each word once."""

    def __init__(self, spec: GemmSpec, own_row: Expr, place: Expr) -> None:
        """`own_row` is the address of the thread's upper row, and `place` that among its four."""
        assert spec.ggml
        self._spec, self._format, self._place, self._own_row = spec, spec.ggml, place, own_row
        self._own_pair = opaque(own_row + T.cast(place // 2 * PANEL * 4 + place % 2 * 2, "uint32"))
        self._row = cache(self._new_row)

    def fragments(self, column: int, count: int) -> list[Expr]:
        """Four registers for each 16 of some columns that share a scale."""
        step, first = divmod(column, self._format.step)
        rounding = f"cvt.rn.{PTX_TYPES[self._spec.x_dtype]}x2.f32"
        rows = [self._row(step, lower).group(first, count) for lower in range(2)]
        return [
            instruction(rounding, values[at + 1], values[at], dtype="uint32")
            for at in range(0, count // 4, 2)
            for values in rows
        ]

    def _new_row(self, step: int, lower: int) -> Row:
        def load(kind: str, start: Expr, word: int) -> Expr:
            at = start + T.uint32(((step * self._format.words + word) * PANEL + 8 * lower) * 4)
            return instruction(f"ld.shared.{kind}", at, dtype="int32")

        words, pairs = partial(load, "b32", self._own_row), partial(load, "u16", self._own_pair)
        loads = cache(words), cache(pairs)
        return Row(self._format, *loads, self._place, _merged, _permuted, w_factor(self._spec))
