"""Loading a w that TMA has descriptors of."""

from abc import abstractmethod
from collections.abc import Iterator

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.ptx import tma
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Mainloop, Share

Boxes = Iterator[tuple[Expr, Expr, tuple[Expr, ...]]]


class BoxedMainloop(Mainloop):
    @abstractmethod
    def w_boxes(self, w: Share, step: Expr) -> Boxes:
        """This block's share of a k-tile: each box's descriptor, address and coordinates."""

    def prefetch_w(self, w: Share, first: Expr, steps: Expr) -> None:
        with T.serial(steps, unroll=False) as step:
            for descriptor, _, at in self.w_boxes(w, first + step):
                tma.prefetch(descriptor, at)

    def load_w(self, w: Share, step: Expr, policy: Expr | None) -> None:
        for descriptor, box, at in self.w_boxes(w, step):
            tma.load(box, descriptor, at, self.pipeline.barrier(), w.multicast.mask, policy)
