"""What each of two consumers sees of a task whose output is too wide for one's registers."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Self

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.collective.pipeline import Pipeline
from tuner.schedules.cuda.ptx.memory import View
from tuner.schedules.cuda.sm90.attention.config import STRIP
from tuner.schedules.cuda.sm90.attention.paging import PagedProblem
from tuner.schedules.cuda.sm90.attention.tiles import PagedTiles
from tuner.schedules.cuda.sm90.mla.config import half_of


class HalfProblem(PagedProblem):
    """The result, and split-KV's parts, are narrowed to the columns from `first` on."""

    def __init__(self, whole: PagedProblem, consumer: int) -> None:
        vars(self).update(vars(whole))
        self._whole, self.heads, out = whole, half_of(whole.heads), whole.out
        self.first = consumer * self.heads.v_dim
        self.out = self._narrowed(View(out.data, tuple(out.shape), out.dtype, tuple(out.strides)))

    def parts(self) -> tuple[View, View]:
        """Both consumers write the same maxima and totals."""
        rows, states = self._whole.parts()
        return self._narrowed(rows), states

    def _narrowed(self, view: View) -> View:
        start = T.reinterpret("int64", view.data) + self.first * view.dtype.bits // 8
        return replace(view, data=T.reinterpret("handle", start))


@T.meta_class
class HalvedTiles(PagedTiles):
    _first_strip = 0

    def seen_by(self, half: HalfProblem) -> Self:
        """The same stages and pipelines, for the PV product of one half."""
        own = copy(self)
        own.heads, own._first_strip = half.heads, half.first // STRIP
        return own

    def _current(self, strip: Expr = 0, row: Expr = 0, byte: Expr = 0) -> Expr:
        return super()._current(self._first_strip + strip, row, byte)


@T.meta_class
class Handover:
    """Each thread of the first consumer passes words to the same thread of the second."""

    def __init__(self, pool: SMEMPool, pairs: int) -> None:
        self._words = pool.alloc((pairs, 128, 2), "uint32", align=8)
        self.pipeline = Pipeline(pool, 1, 4, lanes_read=True, more_producers=127)

    def send(self, words: Sequence[Expr], thread: Expr) -> None:
        self.pipeline.wait_empty()
        for at in range(0, len(words), 2):
            to = self._words.ptr_to([at // 2, thread, 0])
            T.evaluate(T.ptx["st.shared.v2.b32"](to, *words[at : at + 2]))
        T.evaluate(T.ptx.mbarrier.arrive.shared.b64(self.pipeline.barrier()))
        self.pipeline.advance()

    def receive(self, words: Sequence[Expr], thread: Expr) -> None:
        self.pipeline.wait_full()
        for at in range(0, len(words), 2):
            source = self._words.ptr_to([at // 2, thread, 0])
            T.evaluate(T.ptx["ld.shared.v2.b32"](*words[at : at + 2], source))
        self.pipeline.release(0, thread)
        self.pipeline.advance()
