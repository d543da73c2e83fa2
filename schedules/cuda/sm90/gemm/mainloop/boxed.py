"""Loading a w that TMA has descriptors of."""

from abc import abstractmethod
from collections.abc import Iterator

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.ptx import tma
from tuner.schedules.cuda.ptx.tma import Multicast
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Mainloop, Source

Boxes = Iterator[tuple[Expr, Expr, tuple[Expr, ...]]]


class BoxedMainloop(Mainloop):
    @abstractmethod
    def w_boxes(self, w: Source, column: Expr, step: Expr, multicast: Multicast) -> Boxes:
        """This block's share of a k-tile: each box's descriptor, address and coordinates."""

    def prefetch_w(
        self, w: Source, column: Expr, first: Expr, steps: Expr, multicast: Multicast
    ) -> None:
        with T.serial(steps, unroll=False) as step:
            for descriptor, _, at in self.w_boxes(w, column, first + step, multicast):
                tma.prefetch(descriptor, at)

    def load_w(
        self, w: Source, column: Expr, step: Expr, multicast: Multicast, policy: Expr | None
    ) -> None:
        for descriptor, box, at in self.w_boxes(w, column, step, multicast):
            tma.load(box, descriptor, at, self.pipeline.barrier(), multicast.mask, policy)
