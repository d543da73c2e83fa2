"""Paged attention against our own contiguous kernel, on sequences of one length."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from tools.benchmark import winners
from tools.benchmark.results import LATE, RACE_S, Result
from tuner.measure import timing
from tuner.measure.operands import Operands
from tuner.measure.results import Timing
from tuner.ops import Workload, get_operator
from tuner.ops.attention.cache import Cache
from tuner.search.session import Session
from tuner.search.sweep import search_in


def _contiguous(paged: Workload) -> Workload:
    """The sequences share the tokens and the cache equally."""
    batch, tokens, heads, kv_heads, pages, _, dim = paged.shape.values()
    shape = batch, heads, kv_heads, tokens // batch, pages * Cache.of(paged).page // batch, dim
    return get_operator("attention").workload(shape, paged.dtype, {"causal": tokens > batch})


def _fill_evenly(data: Operands) -> None:
    (batch, tokens, _, _, pages, *_), op = data.workload.shape.values(), data.workload.op
    given = get_operator(op).named(data.workload, data.arguments[:-1])
    given["block_table"][:, : pages // batch] = torch.randperm(pages).view(batch, -1)
    given["kv_lens"].fill_(_contiguous(data.workload).shape["keys"])
    if "q_starts" in given:
        given["q_starts"].copy_(torch.arange(0, tokens + 1, tokens // batch))
    for name in ("k_cache", "v_cache"):
        given[name].nan_to_num_()


def _race(session: Session, workload: Workload) -> Result:
    paged, plain = (Operands(w, session.device, 0) for w in (workload, _contiguous(workload)))
    ours = winners.launches(winners.checked(session, paged, {}, LATE))
    (peer,) = winners.launches(winners.checked(session, plain, {}))
    _fill_evenly(paged)
    timers = [*(timing.make_timer(own, paged) for own in ours), timing.make_timer(peer, plain)]
    *times, peer_us = (Timing.of(own).latency_us for own in timing.time_together(timers, RACE_S))
    own, timed = (
        winners.result(session, each.workload, times, {"our contiguous kernel": peer_us})
        for each in (paged, plain)
    )
    return replace(own, roofline=timed.roofline)


def tune(session: Session, workloads: Sequence[Workload]) -> dict[Workload, Callable[[], Result]]:
    search_in(session, [*workloads, *map(_contiguous, workloads)])
    return {workload: partial(_race, session, workload) for workload in workloads}
