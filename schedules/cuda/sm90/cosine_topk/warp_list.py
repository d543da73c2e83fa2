"""A top-k list: the k least distances that a warp has seen, sorted across its lanes."""

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.cosine_topk.declaration import VACANT
from tuner.schedules.cuda.ptx import shuffles


@T.meta_class
class WarpList:
    """Each lane has `slots` neighbouring entries. Of equals, the one offered first stays ahead.

    The k entries in use are the last, so that the distance to beat is always in one register. Those
    before them hold -1, which nothing beats.
    """

    def __init__(self, slots: int, k: Expr, lane: Expr) -> None:
        self.slots, self.lane, self.first = slots, lane, (lane - 32) * slots + k
        self.distances = T.alloc_local((slots,), "float32")
        self.ids = T.alloc_local((slots,), "int32")

    def place(self, slot: Expr) -> Expr:
        """A slot's rank among the k, which is negative if the slot is not in use."""
        return self.first + slot

    @T.inline
    def clear(self) -> None:
        for s in T.unroll(self.slots):
            self.distances[s] = T.Select(self.place(s) < 0, T.float32(-1), T.float32(VACANT))
            self.ids[s] = 0

    @T.inline
    def offer(self, values: Buffer, first_id: Expr) -> None:
        """`values[i]` is the distance of `first_id + 32 * i + lane`."""
        worst, least = T.alloc_local((1,), "float32"), T.alloc_local((1,), "float32")
        better = T.alloc_local((1,), "uint32")
        least[0] = values[0]
        for i in T.unroll(1, values.shape[0]):
            least[0] = T.min(least[0], values[i])
        shuffles.from_lane(worst[0], self.distances[self.slots - 1], 31)
        shuffles.ballot(better[0], least[0] < worst[0])
        if better[0] != 0:
            for i in T.unroll(values.shape[0]):
                shuffles.ballot(better[0], values[i] < worst[0])
                while better[0] != 0:
                    rest: T.uint32 = better[0] & better[0] - T.uint32(1)
                    lane: T.int32 = T.cast(T.popcount(better[0] - rest - T.uint32(1)), "int32")
                    shuffles.from_lane(least[0], values[i], lane)
                    self._insert(least[0], first_id + 32 * i + lane)
                    better[0] = rest
                shuffles.from_lane(worst[0], self.distances[self.slots - 1], 31)

    @T.inline
    def _insert(self, distance: Expr, index: Expr) -> None:
        """Insert an entry, moving all the farther ones down by one."""
        above = T.alloc_local((self.slots,), "float32")
        above_ids = T.alloc_local((self.slots,), "int32")
        shuffles.from_below(above[0], self.distances[self.slots - 1])
        shuffles.from_below(above_ids[0], self.ids[self.slots - 1])
        above[0] = T.Select(self.lane == 0, T.float32(-1), above[0])
        for s in T.unroll(1, self.slots):
            above[s] = self.distances[s - 1]
            above_ids[s] = self.ids[s - 1]
        for s in T.unroll(self.slots):
            if self.distances[s] > distance:
                self.ids[s] = T.Select(above[s] > distance, above_ids[s], index)
                self.distances[s] = T.max(above[s], distance)
