"""An `Epilogue` in a thread's registers: loading its operands, and finishing accumulators.

Values travel as the bits of a uint32, so that nothing waits for a load until a step needs it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.epilogue import Epilogue, Per, Step
from tuner.ops.tir.expressions import as_float
from tuner.schedules.cuda.ptx import arithmetic, memory
from tuner.schedules.generic.cuda.arithmetic import GpuArithmetic

Loaded = Mapping[str, Sequence[Expr]]  # each operand's values for some neighbouring accumulators


@dataclass(frozen=True)
class ThreadEpilogue:
    """Accumulators of integers lie in uint32 registers. All are multiplied by `scale` first."""

    epilogue: Epilogue
    operands: Mapping[str, Buffer]
    scale: float = 1

    def count(self, step: Step, columns: int) -> int:
        """How many of an operand's values so many neighbouring accumulators need."""
        return 1 if step.per == Per.ROW else int(self.epilogue.narrowed(columns, step))

    def index(self, step: Step, at: Expr) -> Expr:
        """The place of a row's value in its vector, or of the first for a column's span."""
        span = self.epilogue.span
        return at if step.per == Per.ROW else self.epilogue.narrowed(at // span * span, step)

    def fetch(self, step: Step, index: Expr) -> Expr:
        """Start loading one value of a vector.

        An index past the end reads the last: that is all a per-tensor scale has, and results past
        the edge are never stored.
        """
        vector = self.operands[step.name]
        last = vector.ptr_to([T.min(index, vector.shape[0] - 1)])
        return memory.load_values(last, 1, step.dtype)[0]

    def fetch_columns(self, column: Expr, columns: int) -> dict[str, list[Expr]]:
        """Start loading what so many accumulators of any row need, from this column's span on."""
        return {
            step.name: [self.fetch(step, self.index(step, column) + at) for at in range(count)]
            for step in self.epilogue.operands(Per.COLUMN)
            for count in [self.count(step, columns)]
        }

    def fetch_elements(self, row: Expr, column: Expr, columns: int) -> dict[str, list[Expr]]:
        """Likewise for the operands that have a value for each element, in one load each."""
        return {
            step.name: memory.load_values(source, count, step.dtype)
            for step in self.epilogue.operands(Per.ELEMENT)
            for count in [self.count(step, columns)]
            for source in [self.element(step, row, self.index(step, column), count)]
        }

    def element(self, step: Step, row: Expr, column: Expr, count: int) -> Expr:
        """The address of `count` values of a matrix, or of the nearest that lie inside it."""
        matrix = self.operands[step.name]
        row, column = T.min(row, matrix.shape[0] - 1), T.min(column, matrix.shape[1] - count)
        return memory.address(matrix, row, column)

    def finish(self, acc: Sequence[Expr], loaded: Loaded) -> list[Expr]:
        """The 32-bit results of some neighbouring accumulators, which must be whole spans."""
        span = self.epilogue.span
        words: list[Expr] = []
        if self.epilogue.out_dtype == "int32":
            return list(map(arithmetic.opaque, acc))
        for first in range(0, len(acc), span):

            def read(step: Step, at: int, first: int = first) -> Expr:
                own = 0 if step.per == Per.ROW else self.epilogue.narrowed(first, step) + at
                return arithmetic.to_float(loaded[step.name][own], step.dtype)

            values = map(self._value, acc[first : first + span])
            words += map(_as_word, self.epilogue.apply([*values], read, GpuArithmetic().activate))
        return words

    def finish_own(self, acc: Sequence[Expr], loaded: Loaded, column: Expr) -> Expr:
        """The result for one column of a span. If the span has one result, that is the one."""
        words = self.finish(acc, loaded)
        return T.Select(column % 2 == 0, *words) if len(words) > 1 else words[0]

    def has_result(self, column: Expr) -> Expr:
        """Whether the thread that has this column of accumulators is to store a result."""
        return column % self.epilogue.span < self.epilogue.results

    def _value(self, acc: Expr) -> Expr:
        value = as_float(T.reinterpret("int32", acc)) if acc.ty.dtype == "uint32" else acc
        return value if self.scale == 1 else value * T.float32(self.scale)


def _as_word(value: Expr) -> Expr:
    """Seeing only its bits used, NVVM would copy an accumulator while wgmma is writing it."""
    (kept,) = arithmetic.in_registers([value], "float32")
    T.evaluate(T.ptx.mov.f32(kept, kept))
    return arithmetic.opaque(T.reinterpret("uint32", kept))
