"""Groups of experts. Each has its own threads, so that its score comes from their registers."""

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.gating.declaration import ABSENT, key_of, logit_of
from tuner.ops.gating.options import GatingSpec
from tuner.schedules.cuda.ptx.shuffles import butterfly, warp_reduce
from tuner.schedules.cuda.sm90.gating.config import GatingConfig


class Layout:
    """Where a thread's i-th value lies. A `member` is a thread's number among its token's.

    A slot is an expert's number if every group were padded to fill its threads. So slots order as
    experts do, and with one group they are the same.
    """

    def __init__(self, config: GatingConfig, groups: int, experts: Expr) -> None:
        self._groups, self._experts = groups, experts
        self._threads = config.group_threads(groups)
        self._group_slots = self._threads * config.values
        self.slots = experts if groups == 1 else groups * self._group_slots

    def slot(self, member: Expr, i: Expr) -> Expr:
        return self._numbered(member, i, self._group_slots)

    def expert(self, member: Expr, i: Expr) -> Expr:
        return self._numbered(member, i, self._experts // self._groups)

    def exists(self, member: Expr, i: Expr) -> Expr:
        """Whether the value is an expert's, and not padding."""
        if self._groups == 1:
            return self.expert(member, i) < self._experts
        inside = member % self._threads + i * self._threads < self._experts // self._groups
        return T.And(inside, member // self._threads < self._groups)

    def _numbered(self, member: Expr, i: Expr, group_size: Expr) -> Expr:
        if self._groups == 1:
            return member + i * self._threads
        return member // self._threads * group_size + member % self._threads + i * self._threads


@T.inline
def _add_best_two(score: Buffer, orders: Buffer, lanes: int) -> None:
    two, theirs = T.alloc_local((2,), "int32"), T.alloc_local((2,), "int32")
    two[0] = orders[0]
    two[1] = ABSENT
    for i in T.unroll(1, orders.shape[0]):
        two[1] = T.max(two[1], T.min(two[0], orders[i]))
        two[0] = T.max(two[0], orders[i])
    for step in T.unroll(lanes.bit_length() - 1):
        for i in T.unroll(2):
            butterfly(theirs[i], two[i], 1 << step)
        two[1] = T.max(T.max(two[1], theirs[1]), T.min(two[0], theirs[0]))
        two[0] = T.max(two[0], theirs[0])
    total: T.float32 = logit_of(two[0]) + logit_of(two[1])
    score[0] = key_of(total)


@T.inline
def keep_top_groups(
    orders: Buffer, scores: Buffer, thread: Expr, config: GatingConfig, spec: GatingSpec
) -> None:
    """Make the other groups' experts absent. `scores` is shared, with a row for each token."""
    lanes = T.meta_var(config.group_threads(spec.groups))
    own, member = T.meta_var(
        (thread // config.threads_per_token, thread % config.threads_per_token)
    )
    score, rank = T.alloc_local((1,), "int32"), T.alloc_local((1,), "int32")
    if spec.bias:
        _add_best_two(score, orders, lanes)
    else:
        score[0] = orders[0]
        for i in T.unroll(1, orders.shape[0]):
            score[0] = T.max(score[0], orders[i])
        warp_reduce(score, lanes, T.max)
    if member % lanes == 0:
        scores[own, member // lanes] = score[0]
    T.cuda.cta_sync()
    rank[0] = 0
    for group in T.unroll(spec.groups):
        other: T.int32 = scores[own, group]
        is_tied = T.meta_var(T.And(other == score[0], group < member // lanes))
        rank[0] += T.cast(T.Or(other > score[0], is_tied), "int32")
    for i in T.unroll(orders.shape[0]):
        orders[i] = T.Select(rank[0] < spec.top_groups, orders[i], ABSENT)
