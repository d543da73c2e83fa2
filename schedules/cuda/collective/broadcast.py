"""An epilogue's operands for a warpgroup's tile of accumulators, in wgmma's layout.

For each group g of eight columns, a lane holds columns 8g + 2(lane % 4) and the next: in
accumulators 4g and 4g + 1 for row lane // 4, and in 4g + 2 and 4g + 3 for eight rows below.
"""

from collections.abc import Callable, Sequence

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.epilogue import Per, Step
from tuner.schedules.cuda.collective.epilogue import ThreadEpilogue
from tuner.schedules.cuda.ptx import memory, shuffles, wgmma


def _keep(into: Buffer, at: Sequence[Expr], values: Sequence[Expr]) -> None:
    for last, value in enumerate(values):
        T.buffer_store(into, value, [*at, last])


def _kept(source: Buffer, *at: Expr) -> list[Expr]:
    return [source[(*at, last)] for last in range(int(source.shape[-1]))]


class BroadcastOperands:
    """Each lane keeps the values for its own rows of accumulators; the warp shares the columns'.

    If `transposed`, the accumulators' rows are the result's columns. `register_of` says where the
    accumulator with an index in that layout is.
    """

    def __init__(
        self,
        thread: ThreadEpilogue,
        acc: Buffer,
        transposed: bool,
        lane: Expr,
        register_of: Callable[[Expr], Expr],
    ) -> None:
        self._register_of = register_of
        self.thread, self.acc, self.transposed, self.lane = thread, acc, transposed, lane
        self.epilogue = epilogue = thread.epilogue
        down, across = (Per.COLUMN, Per.ROW) if transposed else (Per.ROW, Per.COLUMN)
        mma_tiles, columns = int(acc.shape[0]), 2 * int(acc.shape[1])
        self._shape = mma_tiles * wgmma.ROWS, columns
        self._run = 1 if transposed else epilogue.span  # a lane's columns that finish together
        self._rows = {
            step: T.alloc_local((2 * mma_tiles, thread.count(step, epilogue.span)), "uint32")
            for step in epilogue.operands(down)
        }
        self._columns = {
            step: T.alloc_local((-(-self._values(step, columns) // 32), 1), "uint32")
            for step in epilogue.operands(across)
        }

    def fetch(self, row: Expr, column: Expr, warp: Expr) -> None:
        """Start loading the tile's vectors, and bring its matrices into L2."""
        top, self._left = (column, row) if self.transposed else (row, column)
        self._pairs: dict[tuple[int, int, str], Buffer] = {}
        self._top, thread = top + warp % 4 * 16 + self.lane // 4, self.thread
        for step, kept in self._rows.items():
            with T.unroll(kept.shape[0]) as i:
                first = thread.index(step, self._row(i // 2, i % 2))
                _keep(
                    kept, [i], [thread.fetch(step, first + at) for at in range(int(kept.shape[1]))]
                )
        for step, kept in self._columns.items():
            with T.unroll(kept.shape[0]) as i:
                _keep(
                    kept,
                    [i],
                    [thread.fetch(step, thread.index(step, self._left) + i * 32 + self.lane)],
                )
        for step in self.epilogue.operands(Per.ELEMENT):
            rows, columns = self._shape[:: -1 if self.transposed else 1]
            per_line = 128 // DTYPES[step.dtype].itemsize
            lines = -(-thread.count(step, columns) // per_line)
            with T.unroll(-(-rows * lines // 128)) as i:
                line = T.min(i * 128 + warp % 4 * 32 + self.lane, rows * lines - 1)
                at = row + line // lines, thread.index(step, column) + line % lines * per_line
                memory.prefetch(thread.element(step, *at, 1))

    def fetch_elements(self, mma_tile: int, first: int, groups: int) -> None:
        """Start loading the matrices' values for some groups of columns, from `first` on."""
        span, thread, self._first = self.epilogue.span, self.thread, first
        self._elements = {
            step.name: T.alloc_local((groups, 2, 2, thread.count(step, span)), "uint32")
            for step in self.epilogue.operands(Per.ELEMENT)
        }
        if not self._elements:
            return
        if self.loads_pairs:
            self._fetch_pairs(mma_tile, first, groups)
            return
        with T.unroll(groups) as g, T.unroll(2) as i:
            row, column = self._row(mma_tile, i), self._left + (first + g) * 8 + self.lane % 4 * 2
            if self.transposed:
                for j in range(2):
                    for name, values in thread.fetch_elements(column + j, row, span).items():
                        _keep(self._elements[name], [g, i, j], values)
            else:
                for name, values in thread.fetch_elements(row, column, 2).items():
                    for j in range(0, 2, span):
                        _keep(self._elements[name], [g, i, j], values[j : j + span])

    @property
    def loads_pairs(self) -> bool:
        """Whether a transposed tile's matrices can be loaded along their rows, and then turned."""
        sizes = {DTYPES[step.dtype].itemsize for step in self.epilogue.operands(Per.ELEMENT)}
        return self.transposed and self.epilogue.span == 1 and sizes == {2}

    def load_pairs(self, mma_tile: int, first: int, groups: int) -> None:
        """Start the loads of a later `fetch_elements`, unless they have been started."""
        across = self.lane % 4 * 2 - self.lane // 4  # from the lane's own row of accumulators
        for step in self.epilogue.operands(Per.ELEMENT):
            if (mma_tile, first, step.name) in self._pairs:
                return
            pairs = self._pairs[mma_tile, first, step.name] = T.alloc_local((groups, 2), "uint32")
            with T.unroll(groups) as g, T.unroll(2) as i:
                at = self._left + (first + g) * 8 + self.lane // 4, self._row(mma_tile, i) + across
                T.evaluate(T.ptx["ld.global.b32"](pairs[g, i], self.thread.element(step, *at, 2)))

    def _fetch_pairs(self, mma_tile: int, first: int, groups: int) -> None:
        self.load_pairs(mma_tile, first, groups)
        for step in self.epilogue.operands(Per.ELEMENT):
            pairs = self._pairs[mma_tile, first, step.name]
            with T.unroll(groups) as g, T.unroll(2) as i:
                shuffles.transpose(pairs[g, i], pairs[g, i])
                for j in range(2):
                    _keep(self._elements[step.name], [g, i, j], [pairs[g, i] >> T.uint32(16 * j)])

    def finish(self, mma_tile: int, g: Expr) -> Buffer:
        """The results in the places of the lane's four accumulators of a group of columns."""
        words = T.alloc_local((4,), "uint32")
        for j in range(0, 2, self._run):
            loaded = {step.name: self._gathered(step, g, j) for step in self._columns}
            for i in range(2):
                loaded |= {s.name: _kept(kept, 2 * mma_tile + i) for s, kept in self._rows.items()}
                loaded |= {
                    n: _kept(kept, g - self._first, i, j) for n, kept in self._elements.items()
                }
                acc = self._accumulators(mma_tile, 4 * g + 2 * i + j)
                if len(acc) < self.epilogue.span:
                    results = [self.thread.finish_own(self._pair(*acc), loaded, self.lane // 4)]
                else:
                    results = self.thread.finish(acc, loaded)
                for at, word in enumerate(results):
                    T.buffer_store(words, word, [2 * i + j + at])
        return words

    def _accumulators(self, mma_tile: int, first: Expr) -> list[Expr]:
        return [self.acc[mma_tile, self._register_of(first + at)] for at in range(self._run)]

    def _row(self, mma_tile: Expr, i: Expr) -> Expr:
        return self._top + mma_tile * wgmma.ROWS + i * 8

    def _values(self, step: Step, columns: int) -> int:
        """How many values of a vector lie across so many columns of accumulators."""
        return columns if self.transposed else self.thread.count(step, columns)

    def _gathered(self, step: Step, g: Expr, j: int) -> list[Expr]:
        """A vector's values for the lane's columns from j on, from the lanes that hold them."""
        each, values = self._values(step, 2), T.alloc_local((2,), "uint32")
        first, count = g * 4 * each, self._values(step, self._run)
        for at in range(count):
            holder = first % 32 + self.lane % 4 * each + j + at
            shuffles.from_lane(values[at], self._columns[step][first // 32, 0], holder)
        return [values[at] for at in range(count)]

    def _pair(self, own: Expr) -> list[Expr]:
        """Transposed, the other column of a pair is four lanes away."""
        other, is_first = T.alloc_local((1,), self.acc.dtype), self.lane // 4 % 2 == 0
        shuffles.butterfly(other[0], own, 4)
        return [T.Select(is_first, own, other[0]), T.Select(is_first, other[0], own)]
